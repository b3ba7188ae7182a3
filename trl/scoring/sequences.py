"""Scores of whole sequences, for reward training and for reward models that serve as reward functions."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutputWithPast

from ..prefix.carry import Carry
from ..prefix.mixers.attention import gather
from ..prefix.model import PrefixModel
from ..prefix.support import without_adapters
from ..prefix.tree import Node
from .passes import Row
from .scorer import Scorer
from .step import Batch


_TEXT_INPUTS, _IGNORED = {"input_ids", "attention_mask"}, {"margin", "use_cache"}


def _is_text(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and inputs.keys() - _IGNORED == _TEXT_INPUTS


def _read(inputs: Any, pad_token_id: int) -> Batch:
    """Each row up to the token that the head reads: the last that is not the pad token, even if that ends a text."""
    rows = []
    for ids, mask in torch.stack([inputs["input_ids"], inputs["attention_mask"]], 1).cpu().numpy():
        last = np.flatnonzero(ids != pad_token_id).max(initial=0)
        tokens = np.append(ids[:last][mask[:last] != 0], ids[last]).astype(np.int64)
        rows.append(Row(tokens, np.array([len(tokens) - 1])))
    return Batch(rows, inputs["input_ids"].numel(), inputs["input_ids"].numel())


def _run_head(
    model: PrefixModel, wrapped: nn.Module, device: torch.device, carry: Carry, rows: dict[Row, Node]
) -> None:
    last_slots = torch.tensor([carry.layout.spans[node].stop - 1 for node in rows.values()], device=device)
    by_slot: list[torch.Tensor] = []

    def keep_every_slots_score(head: nn.Module, inputs: Any, scores: torch.Tensor) -> None:
        by_slot.append(scores[0])

    def return_each_rows(module: nn.Module, inputs: Any, outputs: Any) -> Any:
        # The model takes the tree for one row. A distributed engine follows what it returns into the backward pass.
        outputs.logits = gather(
            by_slot.pop().to(outputs.logits), last_slots.to(outputs.logits.device)
        ).clone()  # not a view
        return outputs

    with (
        model.inner.score.register_forward_hook(keep_every_slots_score),
        model.outer.register_forward_hook(return_each_rows, prepend=True),
    ):
        logits = model.run(wrapped, carry, device).logits
    for row, own in zip(rows, logits.unbind(), strict=True):
        row.scores["logits"] = own


class SequenceScorer(Scorer):
    """Runs sequence classifiers. Call [`~Scorer.share`] for each."""

    def head_fallback_reason(self, model: nn.Module) -> str | None:
        model = without_adapters(model)
        is_stock = type(model).forward.__module__.startswith("transformers.")
        if not is_stock or "score" not in dict(model.named_children()):
            return f"{type(model).__name__} does not score a sequence by its last token with transformers' own head"
        config: Any = model.config
        if config.output_hidden_states or config.output_attentions:
            return "the model's config asks for hidden states or attentions, which would be those of the tree"
        return None

    def share_reward_models(self, reward_funcs: list[Any], names: list[str]) -> None:
        for name, model in zip(names, reward_funcs, strict=True):
            if isinstance(model, PreTrainedModel):
                self.share(model, f"the reward model {name}")

    def read(self, inputs: Any) -> Batch | None:
        return _read(inputs, self._shared[self.model].config.pad_token_id) if _is_text(inputs) else None

    def __call__(self, model: nn.Module, inputs: Any) -> Any:
        """Do what `model(**inputs)` does, but for the `logits` alone."""
        shared = self.shared(model)
        if shared is None:
            return model(**inputs)
        if not _is_text(inputs):
            self.log_padded_batch(inputs.keys() - _TEXT_INPUTS - _IGNORED or ["no attention_mask"])
            return model(**inputs)
        head = partial(_run_head, shared, model, inputs["input_ids"].device)
        rows = self.score(model, head, partial(_read, inputs, shared.config.pad_token_id))
        return SequenceClassifierOutputWithPast(logits=torch.stack([row.take_scores()["logits"] for row in rows]))
