"""Refuses a misspelt option before it costs a run, and offers the real one."""

import argparse
import difflib
import logging
import re
import sys
from dataclasses import fields
from typing import Any

import yaml

from .utils import DatasetConfig


logger = logging.getLogger(__name__)

_FLAG = re.compile(r"--?[A-Za-z][\w-]+(=.*)?", re.DOTALL)
_LIKENESS = 0.8  # at which `max_step` is `max_steps`, and `max_prompt_length` is not `max_completion_length`


def check_option_names(parser: argparse.ArgumentParser, args: list[str] | None = None, launches: bool = False) -> None:
    """
    Exit with a few lines if the command line or its config file has an option that nothing would take.

    Args:
        parser (`argparse.ArgumentParser`):
            Parser of the training script.
        args (`list[str]`, *optional*):
            The command line, if it is not this process's.
        launches (`bool`, *optional*, defaults to `False`):
            Whether what the script does not know goes to torchrun or `accelerate launch`. If not, a key of the config
            file that resembles no option is only logged, because the file may serve other programs too.
    """
    args, config = _without_config(list(sys.argv[1:] if args is None else args))
    own = {action.dest for action in parser._actions} | {"env"}
    keys = [str(key) for key in config if key not in own]
    flags = [arg for arg in parser.parse_known_args(args)[1] if _FLAG.fullmatch(arg)]
    faults = _faults_in_datasets(config.get("datasets"))
    if keys or flags:
        launchers = _Launchers()
        names = own | launchers.names
        for flag in flags:
            name = flag.partition("=")[0]
            if not (launches and launchers.take(name)):
                nearest = _nearest(name, (names if launches else own) - {"env"} | {"config"})
                faults.append(_fault(f"`{flag}`", nearest and f"--{nearest}"))
        ignored = []
        for key in keys:
            is_taken = launchers.take(f"--{key}")
            if not is_taken and ((nearest := _nearest(key, names)) or launches):
                faults.append(_fault(f"`{key}` in the config file", nearest))
            elif not launches:
                ignored.append(key)
        if ignored:
            logger.warning(f"{parser.prog} does not use these keys of the config file: {', '.join(ignored)}.")
    if faults:
        parser.exit(2, "".join(f"{parser.prog}: error: {fault}\n" for fault in faults))


def _without_config(args: list[str]) -> tuple[list[str], dict[Any, Any]]:
    if "--config" not in args[:-1]:
        return args, {}
    place = args.index("--config")
    with open(args[place + 1], encoding="utf-8") as file:
        config = yaml.safe_load(file)
    return args[:place] + args[place + 2 :], config if isinstance(config, dict) else {}


def _faults_in_datasets(entries: Any) -> list[str]:
    names = {field.name for field in fields(DatasetConfig)}
    keys = [key for entry in entries if isinstance(entry, dict) for key in entry] if isinstance(entries, list) else []
    return [_fault(f"`{key}` under `datasets`", _nearest(str(key), names)) for key in keys if key not in names]


class _Launchers:
    def __init__(self) -> None:
        from accelerate.commands.launch import launch_command_parser
        from torch.distributed.run import get_args_parser

        self.torchrun = set(get_args_parser()._option_string_actions)
        self.flags = {*self.torchrun, *launch_command_parser()._option_string_actions, "--accelerate_config"}
        self.names = {_plain(flag) for flag in self.flags if flag.startswith("--")}

    def take(self, flag: str) -> bool:
        is_abbreviation = sum(each.startswith(flag) for each in self.torchrun) == 1
        return flag in self.flags or is_abbreviation


def _plain(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


def _nearest(name: str, names: set[str]) -> str | None:
    name = _plain(name)
    transposed = [each for each in sorted(names) if sorted(each) == sorted(name)]  # too short to look alike: `sede`
    return next(iter(difflib.get_close_matches(name, names, 1, _LIKENESS) + transposed), None)


def _fault(found: str, nearest: str | None) -> str:
    remedy = f"Did you mean `{nearest}`?" if nearest else "Remove it, or see `--help`."
    return f"{found} is not an option. {remedy}"
