"""Time steps of the fork and of plain upstream, taking turns, and print a Markdown table."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from scripts.series.upstream import Upstream

from . import ROOT
from .cases import CASES, LONG, MAIN_CASES, PAIRS, SHORT, Case, Side
from .commands import COMMANDS, time_command
from .models import prepare_model
from .table import Steps, print_comparison, print_heading


DEFAULT_DATA = ROOT.parent / "shared" / "data"


class RunEnded(Exception):
    pass


class TimedRun:
    """A process of its own, so that its peak memory is its own. It is idle between steps."""

    def __init__(self, package_folder: Path) -> None:
        self.package_folder, self.log = package_folder, tempfile.TemporaryFile("w+")
        self.process: Any = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("timed_run.py")],
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(package_folder), os.environ.get("PYTHONPATH", "")])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )

    def wait_for_imports(self) -> None:
        imported = Path(self.answer()["package"])
        if not imported.is_relative_to(self.package_folder):
            sys.exit(f"error: expected to time the trl in {self.package_folder}, but Python imported {imported}.")

    def ask(self, request: Any) -> None:
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self) -> dict[str, Any]:
        if not (line := self.process.stdout.readline()):
            self.log.seek(0)
            raise RunEnded(self.log.read()[-3000:])
        return json.loads(line)

    def stop(self) -> list[str]:
        """What it has logged of falling back."""
        self.process.kill()
        self.process.communicate()
        with self.log:
            self.log.seek(0)
            return [line.strip() for line in self.log if ", because " in line]


def sides_of(case: Case, same_head: bool) -> list[tuple[Side, bool]]:
    """Each with whether it is given our head. On a GPU, upstream's own head is the one that the fork uses."""
    compares_heads = case.has_fused_head and case.against.package == "fork" and not torch.cuda.is_available()
    return [(case.baseline, False), (case.against, False), *[(case.baseline, True)] * (same_head and compares_heads)]


def started(names: list[str], packages: dict[str, Path], same_head: list[str]) -> Iterator[tuple[str, list[TimedRun]]]:
    """Importing takes longer than a GPU's steps, so as many processes as there are cores do it at once."""
    wave: dict[str, list[TimedRun]] = {}
    for name in names:
        wave[name] = [TimedRun(packages[side.package]) for side, _ in sides_of(CASES[name], name in same_head)]
        runs = [run for own in wave.values() for run in own]
        if len(runs) >= min(os.cpu_count() or 1, 16) or name == names[-1]:
            for run in runs:
                run.wait_for_imports()
            yield from wave.items()
            wave = {}


def measure(case: Case, runs: list[TimedRun], model: str, options: argparse.Namespace) -> list[Steps]:
    turns, rows = 1 + (case.steps or options.steps), case.workload.rows(options.data, options.longer)
    job = {"trainer": case.trainer, "task": case.task, "model": model, "lora": case.lora, "has_tools": case.has_tools}
    for run, (side, forks_head) in zip(runs, sides_of(case, same_head=len(runs) > 2), strict=True):
        config = case.workload.config | side.config | options.config
        batch = config.pop("batch", case.batch) * (1 if case.task == "train" else options.more)
        config |= {"per_device_train_batch_size": batch, "per_device_eval_batch_size": batch, "max_steps": turns}
        config["gradient_accumulation_steps"] = case.workload.rows_per_step * options.more // batch
        run.ask(job | {"rows": rows, "config": config, "forks_head": forks_head})
    for run in runs:
        run.answer()
    steps: dict[TimedRun, list[Any]] = {run: [] for run in runs}
    for turn in range(turns):
        completions: list[Any] = []
        for run in [runs[turn % 2], *runs[2:], runs[1 - turn % 2]]:
            run.ask(completions)
            steps[run].append(run.answer())
            completions = steps[run][-1].pop("completions")
    return [own[1:] for own in steps.values()]  # the first round warms up


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *COMMANDS], default=list(MAIN_CASES))
    parser.add_argument("--same-head", nargs="*", choices=CASES, default=list(CASES), help="cases with that column")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one to warm up")
    parser.add_argument("--size", choices=["tiny", "small", "large"], default="small", help="only small needs a hub")
    parser.add_argument("--more", type=int, default=1, help="this many times the rows in a step")
    parser.add_argument("--longer", type=int, default=1, help="this many prompts joined into one")
    parser.add_argument("--model", help="in place of the model that --size gives for text")
    parser.add_argument("--config", type=json.loads, default={}, help="trainer settings for every side, as JSON")
    parser.add_argument(
        "--data",
        type=Path,
        default=DEFAULT_DATA if DEFAULT_DATA.is_dir() else None,
        help="folder with the workloads' files (default: ../shared/data, or made-up text without it)",
    )
    options = parser.parse_args()
    if min(options.steps, options.more, options.longer) < 1:
        parser.error("--steps, --more and --longer must be at least 1")
    for workload in (LONG, SHORT, PAIRS):
        if options.data is not None and not (options.data / workload.file).is_file():
            parser.error(f"{options.data} has no {workload.file}")
    return options


def main() -> None:
    options, notes, has_failed = parse_options(), [], False
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(
        f"{options.size} models on {device}, {options.steps} timed steps, text from {options.data or 'a generator'}\n"
    )
    print_heading()
    with tempfile.TemporaryDirectory() as folder:
        packages = {"upstream": Path(folder, "upstream"), "fork": ROOT}
        Upstream(ROOT / "upstream.txt", cache=ROOT / ".series").extract(packages["upstream"])
        texts = [str(row) for workload in (LONG, SHORT, PAIRS) for row in workload.rows(options.data)]
        models = {"text": options.model} if options.model else {}
        for kind in {CASES[name].model if name in CASES else "text" for name in options.cases} - models.keys():
            with redirect_stdout(sys.stderr):  # or DeepSpeed logs into the table
                models[kind] = prepare_model(kind, options.size, Path(folder, kind), texts)
        for name, runs in started([name for name in options.cases if name in CASES], packages, options.same_head):
            try:
                print_comparison(name, *measure(CASES[name], runs, models[CASES[name].model], options))
            except RunEnded as error:
                print(f"{name} failed:\n{error}", flush=True)
                has_failed = True
            finally:
                notes += [f"{name}: {line}" for run in runs for line in run.stop()]
        for name in filter(COMMANDS.get, options.cases):
            print_comparison(name, *time_command(name, list(packages.values()), models["text"], options.steps))
    print("", *notes, sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
