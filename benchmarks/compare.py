"""Time steps of the fork and of plain upstream, taking turns, and print a Markdown table."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from scripts.series.checkout import Checkout

from . import ROOT
from .cases import CASES, Case
from .commands import COMMANDS, time_command
from .random_model import save_random_model
from .table import Steps, print_comparison, print_heading


DEFAULT_DATA = ROOT.parent / "shared" / "data"


class TimedRun:
    """Processes of its own, so that its peak memory is its own. They are idle between steps."""

    def __init__(self, stack: ExitStack, package_folder: Path, job: dict[str, Any], processes: int) -> None:
        self.log = stack.enter_context(tempfile.TemporaryFile("w+"))
        self.processes = [
            subprocess.Popen(
                [sys.executable, Path(__file__).with_name("timed_run.py")],
                env=os.environ | {"PYTHONPATH": str(package_folder)} | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                text=True,
            )
            for variables in launch_variables(processes)
        ]
        for process in self.processes:
            stack.callback(process.communicate)
            stack.callback(process.kill)
        imported = Path(self.ask(job)[0]["package"])
        if not imported.is_relative_to(package_folder):
            sys.exit(f"error: expected to time the trl in {package_folder}, but Python imported {imported}.")

    def ask(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        for process in self.processes:
            print(json.dumps(request), file=process.stdin, flush=True)
        answers = [process.stdout.readline() for process in self.processes if process.stdout]
        if not all(answers):
            self.log.seek(0)
            sys.exit(f"{self.log.read()[-3000:]}\nerror: a training process has ended.")
        return list(map(json.loads, answers))

    def step(self, to_repeat: dict[str, Any]) -> dict[str, Any]:
        """The first process's times, with the tokens and the memory of all."""
        answers = self.ask(to_repeat)
        totals = {key: sum(answer.get(key, 0) for answer in answers) for key in ("tokens", "peak_memory")}
        completions = {prompt: ids for answer in answers for prompt, ids in answer["completions"].items()}
        return answers[0] | totals | {"completions": completions}


def launch_variables(processes: int) -> list[dict[str, str]]:
    if processes == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    shared["OMP_NUM_THREADS"] = max((os.cpu_count() or 1) // processes, 1)
    each = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(processes)]
    return [{name: str(value) for name, value in variables.items()} for variables in each]


def measure(case: Case, packages: dict[str, Path], options: argparse.Namespace) -> list[Steps]:
    turns = 2 if case.task == "prepare" else 1 + options.steps  # one preparation takes up to a minute
    job = {
        "trainer": case.trainer,
        "task": case.task,
        "model": case.model or options.model,
        "lora": case.lora,
        "has_reward_model": case.has_reward_model,
        "rows": case.workload.rows(options.data),
    }
    with ExitStack() as stack:
        runs = []
        for side in case.sides:
            config = case.settings | case.workload.config
            config |= {
                "per_device_train_batch_size": side.batch,
                "gradient_accumulation_steps": case.workload.rows_per_step // side.batch // case.processes,
                "per_device_eval_batch_size": side.batch,
                "max_steps": turns,
            }
            side_job = job | {"config": config | side.config | options.config, "forks_head": side.forks_head}
            side_job |= {"prompts": case.prompts, "groups_with_signal": case.groups_with_signal}
            runs.append(TimedRun(stack, packages[side.package], side_job, case.processes))
        rounds = []
        for _ in range(turns):
            baseline = runs[0].step({})
            rounds.append([baseline, *(run.step(baseline["completions"]) for run in runs[1:])])
    return [list(steps) for steps in zip(*rounds[1:], strict=True)]  # the first round warms up


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *COMMANDS, "all"], default=["long", "short"])
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-layers", type=int, help="in place of --model, a Llama with random weights")
    parser.add_argument("--config", type=json.loads, default={}, help="trainer settings for every side, as JSON")
    parser.add_argument(
        "--data",
        type=Path,
        default=DEFAULT_DATA if DEFAULT_DATA.is_dir() else None,
        help="folder with the workloads' files (default: ../shared/data, or made-up text without it)",
    )
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if "all" in options.cases:
        options.cases = [*CASES, *COMMANDS]
    for file in {CASES[name].workload.file for name in options.cases if name in CASES}:
        if options.data is not None and not (options.data / file).is_file():
            parser.error(f"{options.data} has no {file}")
    return options


def main() -> None:
    options = parse_options()
    model = f"{options.random_layers} random layers" if options.random_layers else options.model
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"{model} on {device}, {options.steps} timed steps, prompts from {options.data or 'a generator'}\n")
    print_heading()
    with tempfile.TemporaryDirectory() as folder:
        packages = {"upstream": Path(folder), "fork": ROOT}
        Checkout(ROOT).upstream.extract(packages["upstream"])
        if options.random_layers:
            options.model = str(Path(folder, "model"))
            texts = (
                str(row)
                for name in sorted(CASES.keys() & options.cases)
                for row in CASES[name].workload.rows(options.data)
            )
            save_random_model(Path(options.model), texts, options.random_layers)
        for name in options.cases:
            if name in COMMANDS:
                sides, results = list(packages), time_command(name, list(packages.values()), options)
            else:
                sides, results = list(map(str, CASES[name].sides)), measure(CASES[name], packages, options)
            for side, steps in zip(sides[1:], results[1:], strict=True):
                print_comparison(name, sides[0], side, results[0], steps)


if __name__ == "__main__":
    main()
