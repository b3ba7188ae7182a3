"""Log-probabilities of tokens, and the rest that the fused LM head gives, for GRPO, RLOO, DPO and KTO."""

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from torch import nn

from ..prefix.carry import Carry
from ..prefix.images import SHARED_IMAGES, Processor, RowImages
from ..prefix.mixers.attention import gather
from ..prefix.model import PrefixModel
from ..prefix.support import has_images, without_adapters
from ..prefix.tree import Node
from .experts import auxiliary_loss, routing_by_row
from .passes import Row
from .scorer import Scorer
from .step import Batch


IGNORED = -100
_PER_TOKEN = dict.fromkeys(["log_probs", "entropy", "log_sum_sq_probs", "mean_logits"], torch.float32)
_PER_TOKEN["is_top1"] = torch.bool
_TEXT_INPUTS = {"input_ids", "attention_mask", "position_ids", "support_ids", "output_router_logits", "use_cache"}
_PREFERENCE_COLUMNS = ("input_ids", "attention_mask", "completion_mask", "label", "ref_", "KL_")
# The head's default tiles suit a GPU. On a CPU their temporaries outgrow the cache and are mapped afresh each time.
_CPU_VOCAB_CHUNK_SIZE = 2048


def read_rows(
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    is_scored: torch.Tensor,
    support_ids: torch.Tensor | None = None,
    whole: bool = False,
    images: list[Any] | None = None,
    placeholder: int = 0,
) -> list[Row]:
    """
    A padded batch as rows without padding. This is the only wait for the device.

    `support_ids` belongs to the last columns. Unless `whole`, a row ends where its last label is predicted.
    `images` has a list for each row, which stand where its tokens are `placeholder`.
    """
    rows = []
    on_host = torch.stack([input_ids, attention_mask.to(input_ids), is_scored.to(input_ids)], 1).cpu().numpy()
    for row, (ids, mask, scored) in enumerate(on_host):
        if own_images := images and images[row]:  # the model needs all their placeholders, even in a masked row
            mask[mask.argmax() : np.flatnonzero(ids == placeholder).max(initial=-1) + 1] = 1
        real = np.flatnonzero(mask)
        wanted = np.flatnonzero(scored[real[1:]])
        columns = real[wanted + 1]
        tokens = ids[real] if whole or own_images else ids[real[: wanted.max(initial=-1) + 1]]
        rows.append(Row(tokens.astype(np.int64), wanted, labels=ids[columns], columns=columns - 1))
        if own_images:
            rows[-1].images = found = RowImages.find(own_images, rows[-1].tokens, placeholder)
            rows[-1].tokens[found.positions.start] = found.key
        if support_ids is not None:
            rows[-1].candidates = support_ids[row, torch.from_numpy(columns - len(ids))]
    return rows


def _run_head(
    model: PrefixModel,
    wrapped: nn.Module,
    device: torch.device,
    routing: bool,
    process: Processor,
    carry: Carry,
    rows: dict[Row, Node],
) -> None:
    """The head gets (slot, label) pairs, since a slot where rows part predicts several tokens."""
    layout = carry.layout
    slots = np.concatenate([layout.slots(last.path)[row.wanted] for row, last in rows.items()])
    _, firsts, inverse = np.unique(slots, return_index=True, return_inverse=True)
    row_labels: list[Any] = [row.labels for row in rows]
    pairs = np.stack([slots, np.concatenate(row_labels), firsts[inverse]])
    slots_there, labels, first_of_slot = torch.from_numpy(pairs).to(device)
    candidates = [row.candidates for row in rows if row.candidates is not None and len(row.wanted)]
    router_logits: list[torch.Tensor] = []
    images = {row.images.key: row.images.images for row in rows if row.images is not None}

    def to_pairs(backbone: nn.Module, inputs: Any, outputs: Any) -> Any:
        hidden = outputs.last_hidden_state[0]
        outputs.last_hidden_state = gather(hidden, slots_there.to(hidden.device))[None]
        if routing:  # the head would weigh them by a mask, which a tree does not have
            router_logits.extend(outputs.router_logits or ())
            outputs.router_logits = ()
        return outputs

    with model.inner.base_model.register_forward_hook(to_pairs, prepend=True):
        outputs = model.run(
            wrapped,
            carry,
            device,
            images=(images, process) if images else None,
            fused_lm_head=True,
            shift_labels=labels[None],
            support_ids=torch.cat(candidates)[None] if candidates else None,
            vocab_chunk_size=_CPU_VOCAB_CHUNK_SIZE if device.type == "cpu" else None,
            output_router_logits=routing,
        )
    for name in _PER_TOKEN:
        if (values := outputs.get(name)) is not None:
            # Entropies of one slot must tie exactly, or a quantile would cut between them.
            values = gather(values.T, first_of_slot.to(values.device))[:, 0] if name == "entropy" else values[0]
            for row, own in zip(rows, values.split([len(row.wanted) for row in rows]), strict=True):
                row.scores[name] = own
    if router_logits:
        for row, own in zip(rows, routing_by_row(router_logits, model.config, carry, rows.values()), strict=True):
            row.scores["routing"] = own


def _as_padded(rows: list[Row], shape: torch.Size, device: torch.device, routing: bool) -> SimpleNamespace:
    """What the fused head gives for the padded batch. Rows past its size stood in, and add 0."""
    (count, length), scores = shape, [row.take_scores() for row in rows]
    places = [row.columns + index * (length - 1) for index, row in enumerate(rows[:count])]  # type: ignore[operator]
    places_there = torch.from_numpy(np.concatenate(places)).to(device)
    outputs: dict[str, Any] = {}
    for name in _PER_TOKEN:
        parts = [own[name].to(device) for own in scores[:count] if name in own]
        values = torch.cat(parts) if parts else torch.zeros(0, device=device, dtype=_PER_TOKEN[name])
        padded = values.new_zeros(count * (length - 1))
        outputs[name] = (padded.index_copy(0, places_there, values) if parts else padded).view(count, -1)
    for stand_in in scores[count:]:  # its backward pass must run
        outputs["log_probs"] = outputs["log_probs"] + 0 * stand_in["log_probs"].to(device)
    routings = [own["routing"] for own in scores[:count] if "routing" in own]
    tokens = sum(len(row.tokens) for row in rows[:count])
    outputs["aux_loss"] = auxiliary_loss(routings, tokens, device) if routing else None
    return SimpleNamespace(**outputs)


class TokenScorer(Scorer):
    """Runs language models that have a fused LM head."""

    aux_loss = False
    _process_images: Any = None

    def share_policy(self, ref_model: nn.Module | None, aux_loss: bool) -> None:
        """Call before `ref_model` is wrapped. `aux_loss` is whether the loss balances a mixture of experts."""
        self.aux_loss = aux_loss
        self.share(self.model)
        if ref_model is not None and self.model in self._shared:
            self.share(ref_model, "the reference model")

    def read(self, inputs: Any) -> Batch | None:
        if not isinstance(inputs, Mapping) or not all(name.startswith(_PREFERENCE_COLUMNS) for name in inputs):
            return None
        ids = inputs["input_ids"]
        rows = read_rows(ids, inputs["attention_mask"], inputs["completion_mask"], whole=self.aux_loss)
        return Batch(rows, ids.numel(), ids.numel())

    def expect_images(self, are_there: bool) -> None:
        """Call on every process. All stop sharing if any has images that a tree does not serve."""
        for model, shared in list(self._shared.items()):
            kind = shared.inner.config.model_type
            if has_images(model) and kind not in SHARED_IMAGES and any(gather_object([are_there])):
                self._stop_sharing(model, f", because it does not serve images on `{kind}`")

    def images(self, model: nn.Module, process: Processor, images: list[Any], ids: torch.Tensor) -> dict[str, Any]:
        """What to add to the inputs of a call. A tree processes only the distinct images, when their pass runs."""
        self._process_images = process
        return {"images": images} if self.shared(model) else process(images, ids)

    def _with_placeholder(self, images: list[Any] | None) -> tuple[list[Any] | None, int]:
        if images is None or not self._shared:
            return None, 0
        return images, without_adapters(self.model).config.image_token_id

    def rows_at_once(self, model: nn.Module, batch_size: int, rows: int, images: Any) -> int:
        """How many of `rows` to ask for in one call. Given all of them, a tree shares across batches."""
        if self._step is None:
            self.expect_images(images is not None)
        return rows if not torch.is_grad_enabled() and self.shared(model) else batch_size

    def __call__(self, model: nn.Module, labels: torch.Tensor, batch_size: int | None = None, **inputs: Any) -> Any:
        """
        Do what `model(**inputs, labels=labels, fused_lm_head=True)` does, but for its `loss`.

        `support_ids` may cover only the last columns. Without a gradient, a pass holds as much as `batch_size` rows.
        """
        shared = self.shared(model)
        if shared is None:
            return self.score_padded(model, labels, inputs)
        if unserved := inputs.keys() - _TEXT_INPUTS - {"images"}:
            self.log_padded_batch(unserved)
            return self.score_padded(model, labels, inputs)
        ids, routing = inputs["input_ids"], bool(inputs.get("output_router_logits"))

        def read() -> Batch:
            options = inputs.get("support_ids"), routing, *self._with_placeholder(inputs.get("images"))
            rows = read_rows(ids, inputs["attention_mask"], labels != IGNORED, *options)
            return Batch(rows, ids.numel(), ids.numel())

        head = partial(_run_head, shared, model, ids.device, routing, self._process_images)
        rows = self.score(model, head, read, batch_size)
        return _as_padded(rows, ids.shape, ids.device, routing)

    def score_padded(self, model: nn.Module, labels: torch.Tensor, inputs: dict[str, Any]) -> Any:
        if (support_ids := inputs.get("support_ids")) is not None:
            padding = labels.size(1) - support_ids.size(1)
            inputs = inputs | {"support_ids": F.pad(support_ids, (0, 0, padding, 0), value=-1)}
        return model(**inputs, labels=labels, fused_lm_head=True)
