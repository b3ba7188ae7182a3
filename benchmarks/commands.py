"""Times whole `trl` commands, from the start of Python to the saved model."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import ROOT
from .table import Steps


COMMANDS = {
    "command-start-up": "grpo --config examples/grpo.yaml --max_steps 1 --max_completion_length 1"
    " --num_generations 2 --per_device_train_batch_size 2",
    "command-grpo": "grpo --config examples/grpo.yaml --max_steps 4",
    "command-rloo": "rloo --config examples/grpo.yaml --max_steps 4",
    "command-reward": "reward --config examples/reward.yaml",
}


def _time_once(arguments: list[str], package_folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output_dir, tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            [Path(sys.executable).with_name("trl"), *arguments, "--output_dir", output_dir],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(package_folder)},
            stdout=log,
            stderr=log,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if status:
        sys.exit(f"{output[-3000:]}\nerror: `trl {arguments[0]}` failed.")
    if ("share_prompts" in output) != (package_folder == ROOT):
        sys.exit(f"error: expected to time the trl in {package_folder}, but another ran.")
    return {"step": seconds, "peak_memory": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}


def time_command(name: str, package_folders: list[Path], model: str, runs: int) -> list[Steps]:
    arguments = [*COMMANDS[name].split(), "--model_name_or_path", model]
    rounds = [[_time_once(arguments, folder) for folder in package_folders] for _ in range(1 + runs)]
    return [list(runs) for runs in zip(*rounds[1:], strict=True)]  # the first round fills the caches
