"""The benchmark's Markdown table, with one row for each comparison."""

from statistics import mean


COLUMNS = ["case", "baseline", "against", "seconds", "speed-up", "rollout", "the rest", "peak GiB", "memory"]
COLUMNS += ["tokens", "gradient norm"]

Steps = list[dict[str, float]]


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading() -> None:
    _print_row(COLUMNS)
    _print_row(["---"] * len(COLUMNS))


def print_comparison(case: str, baseline_name: str, name: str, baseline: Steps, steps: Steps) -> None:
    def means(key: str) -> list[float]:
        return [mean(step.get(key, 0) for step in side) for side in (baseline, steps)]

    def speed_up(phase: str) -> str:
        theirs, ours = means(phase)
        return f"{theirs / ours:.2f}x"

    def both(values: list[float], digits: int) -> str:
        return " / ".join(f"{value:.{digits}f}" for value in values) if any(values) else ""

    by_step = [theirs["step"] / ours["step"] for theirs, ours in zip(baseline, steps, strict=True)]
    peaks = [side[-1]["peak_memory"] / 2**30 for side in (baseline, steps)]
    has_phases = "rollout" in steps[0] and means("training")[0] > means("step")[0] / 100
    cells = [case, baseline_name, name, both(means("step"), 1)]
    cells.append(speed_up("step") + (f" ({min(by_step):.2f}–{max(by_step):.2f})" if len(steps) > 1 else ""))
    cells += [speed_up(phase) if has_phases else "" for phase in ("rollout", "training")]
    cells += [both(peaks, 1), f"{peaks[1] / peaks[0]:.0%}", both(means("tokens"), 0), both(means("grad_norm"), 2)]
    _print_row(cells)
