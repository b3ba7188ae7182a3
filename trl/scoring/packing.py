"""Packs a padded batch into one row that holds each prompt once, and no padding.

    . a b c | x y .                       stems    completions
    . a b c | u v w     becomes    input  a b d    c x  c u v  e
    . . d e | z . .                label           x y  u v w  z

A prompt's last token predicts each completion's first, so it goes with the completions; the rest is the prompt's
stem. A completion's last token predicts nothing, so it is only a label.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Sequence:
    """One row of the padded batch, as it lies in the packed row."""

    slots: torch.Tensor  # (length,) where its tokens are, in reading order
    borrowed: int  # how many of the first slots are a stem that another sequence computes

    @property
    def owned(self) -> int:
        return len(self.slots) - self.borrowed


@dataclass(frozen=True)
class PackedBatch:
    sequences: list[Sequence]
    batch_shape: tuple[int, int]
    completion_length: int
    sources: torch.Tensor  # (packed length,) each slot's index in the flattened batch
    label_sources: torch.Tensor  # (completion tokens,) the same for the labels, which belong to the last slots

    def inputs(self, padded: torch.Tensor) -> torch.Tensor:
        """(batch, length) -> (1, packed length)"""
        return padded.flatten()[self.sources][None]

    def labels(self, padded: torch.Tensor) -> torch.Tensor:
        """(batch, length, ...) -> (1, completion tokens, ...)"""
        return padded.flatten(0, 1)[self.label_sources][None]

    def unpack(self, scores: torch.Tensor) -> torch.Tensor:
        """(1, completion tokens) -> (batch, completion length), with zeros at padding"""
        rows, length = self.batch_shape
        padded = scores.new_zeros(rows * length).index_copy(0, self.label_sources.to(scores.device), scores[0])
        return padded.view(rows, length)[:, -self.completion_length :]


def pack(input_ids: torch.Tensor, attention_mask: torch.Tensor, completion_length: int) -> PackedBatch | None:
    """Pack left-padded prompts followed by right-padded completions. Returns `None` for any other batch."""
    rows, length = input_ids.shape
    boundary = length - completion_length
    # The only wait for the device: all the indices are worked out on the host.
    ids, mask = torch.stack([input_ids, attention_mask]).cpu()
    mask = mask.bool()
    columns = torch.arange(length)
    starts = boundary - mask[:, :boundary].sum(1, keepdim=True)
    ends = boundary + mask[:, boundary:].sum(1, keepdim=True)
    if (starts == boundary).any() or not torch.equal(mask, (columns >= starts) & (columns < ends)):
        return None

    # Every process must run the model, so a batch of empty completions still scores one (masked) token.
    if (ends == boundary).all():
        ends[0] += 1
    scored_rows = (ends[:, 0] > boundary).nonzero()[:, 0].tolist()
    groups = ids.masked_fill(~mask, -1)[:, :boundary].unique(dim=0, return_inverse=True)[1].tolist()
    stem_owners = {groups[row]: row for row in reversed(scored_rows)}

    in_stem = torch.zeros_like(mask)
    in_stem[list(stem_owners.values()), : boundary - 1] = True
    in_completion = (columns >= boundary - 1) & (columns < ends - 1)
    stem_sources, completion_sources = (part.flatten().nonzero()[:, 0] for part in (in_stem & mask, in_completion))
    sources = torch.cat([stem_sources, completion_sources])
    slots = torch.empty_like(ids)
    slots.view(-1)[sources] = torch.arange(len(sources))

    sequences = []
    for row in scored_rows:
        owner = stem_owners[groups[row]]
        stem = slots[owner, int(starts[row]) : boundary - 1]
        completion = slots[row, boundary - 1 : int(ends[row]) - 1]
        sequences.append(Sequence(torch.cat([stem, completion]), borrowed=0 if row == owner else len(stem)))
    device = input_ids.device
    return PackedBatch(
        sequences, (rows, length), completion_length, sources.to(device), (completion_sources + 1).to(device)
    )
