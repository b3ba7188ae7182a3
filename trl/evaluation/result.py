"""What one run of `trl eval` found, in enough detail for a later one to be paired with it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .estimates import Estimate, estimates


RECORD = "_eval_record.json"
_FORMAT_VERSION = 1
_WITH_AN_EVAL_VERSION = ("temperature", "top_p", "top_k", "max_completion_length", "num_generations")
_OTHER_SETTINGS = (
    *("min_p", "repetition_penalty", "vllm_structured_outputs_regex", "seed", "use_vllm", "bf16", "fp16"),
    *("chat_template_kwargs", "chat_template_path", "tools", "environment_factory", "max_tool_calling_iterations"),
    *("dtype", "load_in_4bit", "load_in_8bit"),
)


def sampling_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a run's options that shape its samples, as evaluation applies them."""
    settings = {name: options[name] for name in (*_WITH_AN_EVAL_VERSION, *_OTHER_SETTINGS)}
    own = {name: options[f"{name}_eval"] for name in _WITH_AN_EVAL_VERSION if options[f"{name}_eval"] is not None}
    settings |= (options["generation_kwargs"] or {}) | own | (options["generation_kwargs_eval"] or {})
    return json.loads(json.dumps(settings, default=str))


@dataclass
class Result:
    model: str
    settings: dict[str, Any]
    prompts: list[str]  # a fingerprint of each row's prompt
    rows: list[str]  # and of the whole row
    names: list[str]
    weights: list[float]
    pass_at_k: list[int]
    pass_threshold: float
    rewards: torch.Tensor  # (prompts, generations, functions), with NaN for no score

    def estimates(self) -> dict[str, Estimate]:
        weights = torch.tensor(self.weights)
        return dict(estimates(self.rewards, self.names, weights, self.pass_at_k, self.pass_threshold))

    def solved(self) -> dict[str, tuple[int, int, int]]:
        """For each function, how many prompts it scored, and on how many none and all of those completions passed."""
        scored, passed = (~self.rewards.isnan()).sum(1), (self.rewards >= self.pass_threshold).sum(1)
        counts = torch.stack([scored > 0, (scored > 0) & (passed == 0), (scored > 0) & (passed == scored)]).sum(1)
        return {name: tuple(each) for name, each in zip(self.names, counts.T.tolist(), strict=True)}

    def write(self, file: Path) -> None:
        record = vars(self) | {"rewards": self.rewards.tolist(), "format_version": _FORMAT_VERSION}
        file.write_text(json.dumps(record), encoding="utf-8")

    @classmethod
    def read(cls, folder: str) -> "Result":
        file = Path(folder, RECORD)
        if not file.is_file():
            raise FileNotFoundError(
                f"`compare_to` is {folder}, which holds no result of `trl eval`: there is no {file.absolute()}. Name "
                "the folder that an earlier run said it wrote to."
            )
        try:
            record = json.loads(file.read_bytes())
            if record.pop("format_version") != _FORMAT_VERSION:
                raise ValueError("another version of TRL wrote it")
            return cls(**record | {"rewards": torch.tensor(record["rewards"], dtype=torch.float32)})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"Cannot read {file}: {error}. Evaluate the earlier model again.") from None
