"""Calls a command's script in this process, with a YAML file of options."""

import importlib
import tempfile

import yaml


SMALL = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none", "save_strategy": "no"}


def run_script(name, *flags, **options):
    script = importlib.import_module(f"trl.scripts.{name}")
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(SMALL | options, file)
        file.flush()
        arguments = script.make_parser().parse_args_and_config(["--config", file.name, *map(str, flags)])
    script.main(*arguments)
