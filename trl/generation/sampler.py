"""Draws the next token of each unfinished row."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


_FIRST_CANDIDATES = 256


class _Nucleus(LogitsProcessor):
    """`top_p`, among the likeliest tokens. Only a row whose nucleus is not among them looks at eight times as many."""

    def __init__(self, warper: TopPLogitsWarper) -> None:
        self.warper = warper

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return self._among(_FIRST_CANDIDATES, input_ids, scores)

    def _among(self, candidates: int, input_ids: Any, scores: Any) -> Any:
        if 2 * candidates > scores.size(1):
            return self.warper(input_ids, scores)
        top, tokens = scores.topk(candidates)
        probabilities = (top - scores.logsumexp(1, keepdim=True)).exp()
        totals = probabilities.cumsum(1)
        is_outside = totals - probabilities >= self.warper.top_p
        is_outside[:, : self.warper.min_tokens_to_keep] = False
        kept = torch.full_like(scores, -math.inf).scatter_(1, tokens, top.masked_fill(is_outside, -math.inf))
        if len(wider := (totals[:, -1] < self.warper.top_p).nonzero()[:, 0]):
            kept[wider] = self._among(8 * candidates, input_ids, scores[wider])
        return kept


def without_full_sorts(processors: LogitsProcessorList) -> LogitsProcessorList:
    return LogitsProcessorList(_Nucleus(each) if type(each) is TopPLogitsWarper else each for each in processors)


# These treat every row alike. Any other may keep something for each row of the batch, such as its padding.
_ROW_BLIND = (
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    _Nucleus,
)
_BLOCK = 128


def next_scores(processors: Any, sequences: torch.Tensor, rows: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """`sequences` is the whole batch so far, and `logits` (rows, vocabulary) belongs to its `rows`."""
    logits = logits.to(sequences.device, torch.float32)
    if all(type(processor) in _ROW_BLIND for processor in processors):
        return processors(sequences[: len(rows)], logits)  # they read only its length
    return processors(sequences, logits.new_zeros(len(sequences), logits.size(1)).index_copy_(0, rows, logits))[rows]


def draw(scores: torch.Tensor) -> torch.Tensor:
    """
    (rows, vocabulary) -> (rows,), each from the softmax of its scores.

    `multinomial` takes a random number for every choice. Choosing a block of the vocabulary, and then a token in it,
    gives the same distribution with a few hundred.
    """
    if padding := -scores.size(1) % _BLOCK:
        scores = F.pad(scores, (0, padding), value=-math.inf)
    blocks = scores.softmax(1).unflatten(1, (-1, _BLOCK))
    block = blocks.sum(2).multinomial(1)
    within = blocks.gather(1, block[:, :, None].expand(-1, 1, _BLOCK))[:, 0].multinomial(1)
    return (block * _BLOCK + within)[:, 0]
