"""Train upstream, the fork and the fork with dynamic sampling on one task, and plot their held-out reward."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from scripts.series.checkout import Checkout

from . import ROOT


SIDES = {
    "TRL 1.21.0": ("upstream", {}),
    "fork": ("fork", {}),
    "fork with dynamic sampling": ("fork", {"dynamic_sampling": True}),
}

Curve = list[dict[str, float]]  # step, seconds and reward at each evaluation


def train(package: Path, config: dict[str, object]) -> Curve:
    finished = subprocess.run(
        [sys.executable, Path(__file__).with_name("learning_run.py"), json.dumps(config)],
        env=os.environ | {"PYTHONPATH": str(package)},
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        sys.exit(f"{finished.stderr[-3000:]}\nerror: the training process ended with {finished.returncode}.")
    answer = json.loads(finished.stdout.splitlines()[-1])
    if not Path(answer["package"]).is_relative_to(package):
        sys.exit(f"error: expected to train the trl in {package}, but Python imported {answer['package']}.")
    return answer["curve"]


def plot(curves: dict[str, list[Curve]], file: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (key, label) in zip(panels, {"seconds": "seconds of training", "step": "steps"}.items(), strict=True):
        for index, (name, seeds) in enumerate(curves.items()):
            for curve in seeds:
                panel.plot(*([point[each] for point in curve] for each in (key, "reward")), f"C{index}", alpha=0.25)
            means = (
                [mean(p[each] for p in points) for points in zip(*seeds, strict=True)] for each in (key, "reward")
            )
            panel.plot(*means, f"C{index}", marker="o", markersize=3, label=name)
        panel.set_xlabel(label)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out reward")
    panels[0].legend(frameon=False, title="mean, and each seed")
    figure.savefig(file, dpi=110)


def print_table(curves: dict[str, list[Curve]], target: float) -> None:
    steps = [f"step {point['step']:.0f}" for point in next(iter(curves.values()))[0]]
    rows = [["side", *steps, "seconds a step", f"seconds to {target}, by seed"], ["---"] * (len(steps) + 3)]
    for name, seeds in curves.items():
        rewards = ([point["reward"] for point in points] for points in zip(*seeds, strict=True))
        times = (next((f"{p['seconds']:.0f}" for p in curve if p["reward"] >= target), "never") for curve in seeds)
        pace = mean(curve[-1]["seconds"] / curve[-1]["step"] for curve in seeds)
        cells = (f"{mean(each):.2f} ({min(each):.2f}–{max(each):.2f})" for each in rewards)
        rows.append([name, *cells, f"{pace:.1f}", ", ".join(times)])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(prog="make learning ARGS=", description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--target", type=float, default=0.6, help="the reward to time")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "learning.png")
    options = parser.parse_args()
    curves: dict[str, list[Curve]] = {name: [] for name in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        packages = {"upstream": Path(folder), "fork": ROOT}
        Checkout(ROOT).upstream.extract(packages["upstream"])
        for seed in range(options.seeds):
            for name, (package, config) in SIDES.items():
                curves[name].append(train(packages[package], config | {"seed": seed, "max_steps": options.steps}))
                print(name, json.dumps(curves[name][-1]), file=sys.stderr)
    print_table(curves, options.target)
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
