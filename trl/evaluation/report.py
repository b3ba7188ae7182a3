"""What `trl eval` shows: its progress, and then its result as a table and in words."""

import math
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback

from .comparison import CONFIDENCE, Change
from .result import Result


class Progress(TrainerCallback):
    """Counts prompts. transformers' own bar counts batches, and shows nothing for a stream."""

    def __init__(self, prompts: int, args: Any) -> None:
        self.prompts_per_batch = args.eval_batch_size * args.world_size // args.num_generations_eval
        self.bar = tqdm(total=prompts, desc="Evaluating", unit="prompt", disable=args.disable_tqdm)

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        self.bar.update(min(self.prompts_per_batch, self.bar.total - self.bar.n))

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.bar.close()


def result_lines(result: Result, metrics: dict[str, float], changes: dict[str, Change]) -> list[str]:
    prompts, generations, _ = result.rewards.shape
    table = [["", "value", "stderr", *(["earlier", "change", "stderr", ""] if changes else [])]]
    for key, estimate in result.estimates().items():
        table.append([_label(key), _number(estimate.mean), _number(estimate.stderr)])
        if change := changes.get(key):
            verdict = "beyond noise" if change.is_beyond_noise else "within noise"
            table[-1] += [_number(change.before), _number(change.size, "+"), _number(change.stderr), verdict]
    widths = [max(len(row[place]) for row in table if place < len(row)) for place in range(len(table[0]))]
    lines = [f"{result.model} on {prompts} prompts, with {generations} completions for each", ""]
    for label, *cells in table:
        lines.append("  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip())

    length, cut_off = metrics["eval_completions/mean_length"], metrics["eval_completions/clipped_ratio"]
    lines += ["", f"A completion has {length:.1f} tokens on average, and {cut_off:.0%} were cut off."]
    for name, (scored, never, always) in result.solved().items():
        counts = f"{never} of {scored} prompts were never solved and {always} always"
        lines.append(f"By {name} >= {result.pass_threshold:g}, {counts}." if scored else f"{name} scored nothing.")
    return lines


def comparison_lines(earlier: Result, changes: dict[str, Change], remarks: list[str]) -> list[str]:
    lines = ["", f"Compared with {earlier.model}, prompt by prompt, at {CONFIDENCE:.0%} confidence:"]
    for key, change in changes.items():
        if change.is_beyond_noise:
            low, high = _number(abs(change.size) - change.margin), _number(abs(change.size) + change.margin)
            verb = "rose" if change.size > 0 else "fell"
            lines.append(f"  {_label(key)} {verb} beyond noise, by {low} to {high}.")
    if within := [_label(key) for key, change in changes.items() if not change.is_beyond_noise]:
        lines.append(f"  Within noise: {', '.join(within)}.")
    return lines + remarks


def show(lines: list[str]) -> None:
    """Names and paths are the user's, and must not act on the terminal."""
    for line in lines:
        tqdm.write("".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in line))


def _label(key: str) -> str:
    return "total reward" if key == "reward" else " ".join(key.removeprefix("rewards/").rsplit("/", 1))


def _number(value: float, sign: str = "") -> str:
    if math.isnan(value):
        return "-"
    return f"{value:{sign}.3f}" if value == 0 or 0.001 <= abs(value) < 1e6 else f"{value:{sign}.1e}"
