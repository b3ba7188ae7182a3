"""Tries a user's collator on a few pairs, since a wrong one fails far from its cause or trains on the wrong pairs."""

from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import torch


_CONTRACT = (
    "RewardTrainer needs no `data_collator`: it pads pairs itself, so leave the argument out. A custom one gets rows "
    "with `chosen_ids` and `rejected_ids`, and for B rows must return `input_ids` and `attention_mask` tensors of 2B "
    "rows: the B chosen sequences, then the B rejected ones in the same order, padded with the tokenizer's pad token."
)
_COLUMNS = ("chosen_ids", "rejected_ids", "margin")
_MOST_PAIRS = 8


def check_collator(collator: Callable[[list[Any]], Any], dataset: Any, args: Any, pad_token_id: int) -> None:
    evaluation_batch = args.per_device_eval_batch_size if args.eval_strategy != "no" else 1
    examples = [
        {key: value for key, value in example.items() if key in _COLUMNS or not args.remove_unused_columns}
        for example in islice(dataset, min(max(args.per_device_train_batch_size, evaluation_batch), _MOST_PAIRS))
    ]
    if not all("chosen_ids" in example for example in examples):  # a subclass has prepared rows of its own
        return
    pairs = [(_as_text(example["chosen_ids"]), _as_text(example["rejected_ids"])) for example in examples]
    name = getattr(collator, "__name__", type(collator).__name__)
    try:
        batch = collator(examples)
    except Exception as error:
        raise ValueError(f"The collator {name} cannot batch pairs ({type(error).__name__}). {_CONTRACT}") from error
    if fault := _fault(batch, pairs, pad_token_id):
        raise ValueError(f"The collator {name} {fault}. {_CONTRACT}")


def _as_text(ids: Any) -> str:
    return "".join(f" {int(token)} " for token in ids)


def _fault(batch: Any, pairs: list[tuple[str, str]], pad_token_id: int) -> str | None:
    if not isinstance(batch, Mapping):
        return f"returned a {type(batch).__name__}, not a dict"
    for key in ("inputs_embeds" if "inputs_embeds" in batch else "input_ids", "attention_mask"):
        if not isinstance(batch.get(key), torch.Tensor):
            return f"returned no `{key}` tensor, only {list(batch)}"
        if len(batch[key]) != 2 * len(pairs):
            return f"returned {len(batch[key])} rows of `{key}` for {len(pairs)} pairs"
    ids, mask = batch.get("input_ids"), batch["attention_mask"].bool()
    if ids is None or ids.shape != mask.shape:
        return None

    after_the_end = mask.flip(1).cumsum(1).flip(1) == 0
    if wrong := set(ids[after_the_end].tolist()) - {pad_token_id}:
        return f"pads with token {wrong.pop()}, but the model finds a sequence's end by its pad token, {pad_token_id}"

    rows = [_as_text(row[is_token]) for row, is_token in zip(ids, mask, strict=True)]
    # A collator may cut a sequence or add to it. One that rewrites it cannot be judged.
    sources = [
        {(index, side) for index, pair in enumerate(pairs) for side, text in enumerate(pair) if _overlap(row, text)}
        for row in rows
    ]
    for row, (first, second) in enumerate(zip(sources[: len(pairs)], sources[len(pairs) :], strict=True)):
        if first and second and not any((index, 0) in first and (index, 1) in second for index in range(len(pairs))):
            return f"splits pairs: rows {row} and {row + len(pairs)} are not one pair's chosen and rejected sequences"
    return None


def _overlap(row: str, sequence: str) -> bool:
    return row in sequence or sequence in row
