"""The benchmark's Markdown table, with one row for each case."""

from statistics import mean


COLUMNS = ["case", "seconds", "speed-up", "same head", "computed", "rollout", "the rest", "peak GiB", "memory"]
COLUMNS += ["gradient norm"]

_AVERAGED = ("step", "rollout", "grad_norm")

Steps = list[dict[str, float]]


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_heading() -> None:
    _print_row(COLUMNS)
    _print_row(["---"] * len(COLUMNS))


def _mean(steps: Steps, key: str) -> float:
    return mean(step.get(key, 0) for step in steps)


def print_comparison(case: str, baseline: Steps, steps: Steps, with_our_head: Steps | None = None) -> None:
    """`with_our_head` is given its completions, so its rollout counts as the baseline's."""

    def both(values: list[float]) -> str:
        return " / ".join(f"{value:#.3g}".rstrip(".") for value in values) if any(values) else ""

    def ratio(theirs: float, ours: float) -> str:
        return f"{theirs / ours:.2f}x"

    seconds, rollouts, norms = ([_mean(each, key) for each in (baseline, steps)] for key in _AVERAGED)
    rests = [whole - rollout for whole, rollout in zip(seconds, rollouts, strict=True)]
    has_phases = rollouts[0] > 0 and rests[0] > seconds[0] / 20
    by_step = [theirs["step"] / ours["step"] for theirs, ours in zip(baseline, steps, strict=True)]
    peaks = [side[-1]["peak_memory"] / 2**30 for side in (baseline, steps)]
    computed = _mean(steps, "sharing/computed_fraction")
    cells = [case, both(seconds), ratio(*seconds) + (f" ({min(by_step):.1f}–{max(by_step):.1f})" if steps[1:] else "")]
    cells.append(ratio(rollouts[0] + _mean(with_our_head, "step"), seconds[1]) if with_our_head else "")
    cells.append(f"{computed:.0%}" if computed else "")
    cells += [ratio(*phase) if has_phases else "" for phase in (rollouts, rests)]
    _print_row([*cells, both(peaks), f"{peaks[1] / peaks[0]:.0%}", both(norms)])
