"""Turns pairs into tokens, a batch at a time, and gives a reward model the same tokens when it is used."""

import json
from collections import defaultdict
from typing import Any

from transformers import BatchEncoding
from transformers.utils import has_file

from .pair_checks import SIDES, pair_fault
from .row_checks import bad_row


# In a saved tokenizer's config: its model was trained on plain text with special tokens and a closing end token.
_CLOSES_PLAIN_TEXT = "trl_closes_plain_text"


def mark_trained_on_plain_text(tokenizer: Any) -> None:
    tokenizer.init_kwargs[_CLOSES_PLAIN_TEXT] = True


def was_trained_on_plain_text(tokenizer: Any) -> bool:
    return vars(tokenizer).get("init_kwargs", {}).get(_CLOSES_PLAIN_TEXT, False)


def plain_text_inputs(tokenizer: Any, prompts: list[str], completions: list[str]) -> BatchEncoding:
    """A padded batch with the tokens that reward training would have given these sequences."""
    texts = [prompt + _closed(tokenizer, text) for prompt, text in zip(prompts, completions, strict=True)]
    return tokenizer.pad({"input_ids": _encode_texts(tokenizer, texts)}, padding_side="right", return_tensors="pt")


def reward_tokenizer_source(given: Any, model_id: str) -> str:
    """An adapter's `model_id` is its base model's, whose tokenizer may differ from the one saved with the adapter."""
    is_adapter = isinstance(given, str) and given != model_id
    return given if is_adapter and has_file(given, "tokenizer_config.json") else model_id


def _closed(tokenizer: Any, text: str) -> str:
    end = tokenizer.eos_token or ""  # an encoder may have none, and close with a separator by itself
    return text if text.endswith(end) else text + end


def _encode_texts(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    # Text that was rendered by a chat template has its special tokens already.
    is_rendered = [tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token) for text in texts]
    encoded = {}
    for kind in set(is_rendered):
        alike = [text for text, rendered in zip(texts, is_rendered, strict=True) if rendered == kind]
        encoded[kind] = iter(tokenizer(alike, add_special_tokens=not kind, return_attention_mask=False)["input_ids"])
    return [next(encoded[kind]) for kind in is_rendered]


def _encode_chats(tokenizer: Any, chats: list[Any], options: dict[str, Any]) -> list[list[int]]:
    options = {"tokenizer_kwargs": {"return_attention_mask": False}} | options
    return tokenizer.apply_chat_template(chats, tokenize=True, return_dict=True, **options)["input_ids"]


def _template_options(tools: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    # Some templates describe tools even when the list is empty.
    return {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None, **(kwargs or {})}


def _repeats_prompt(pair: dict[str, Any]) -> bool:
    """As in UltraFeedback, whose conversations are whole and whose 'prompt' is a copy of the question, as text."""
    return isinstance(pair.get("prompt"), str) and all(
        isinstance(pair[side], list)
        and pair["prompt"].strip() in (str(m.get("content")).strip() for m in pair[side] if isinstance(m, dict))
        for side in SIDES
    )


def tokenize_pairs(
    batch: Any, rows: list[int], tokenizer: Any, dataset_name: str, keep_text: bool
) -> dict[str, list[Any]]:
    """
    For `dataset.map(batched=True, with_indices=True)`.

    Args:
        batch (`Mapping[str, list]`):
            Columns of the pairs.
        rows (`list[int]`):
            Their places in the dataset.
        tokenizer ([`~transformers.PreTrainedTokenizerBase`]):
            Tokenizer of the model.
        dataset_name (`str`):
            Name of the dataset, for messages.
        keep_text (`bool`):
            Whether a collator will see 'chosen' and 'rejected', which then become the whole sequences.

    Returns:
        `dict[str, list]`: The columns 'chosen_ids' and 'rejected_ids'.
    """
    columns = {name: batch[name] for name in (*SIDES, "prompt") if name in batch}
    tools, kwargs = (
        batch[name] if name in batch else [None] * len(rows) for name in ("tools", "chat_template_kwargs")
    )
    sequences: dict[str, list[Any]] = {side: [] for side in SIDES}
    alike = defaultdict(list)  # the places of the pairs that one call can tokenize
    for place, row in enumerate(rows):
        pair = {name: column[place] for name, column in columns.items()}
        if _repeats_prompt(pair):
            del pair["prompt"]
        if fault := pair_fault(pair):
            raise bad_row(dataset_name, row, *fault)
        is_text = isinstance(pair["chosen"], str)
        own_template = (kwargs[place] or {}).get("chat_template")
        if not is_text and not (tokenizer.chat_template or own_template):
            raise ValueError(
                f"The {dataset_name} dataset holds conversations, but the tokenizer has no chat template. Pass "
                "`--chat_template_path` (`chat_template_path` in Python) with a Jinja file or the name of a model "
                "that has one, or give the pairs as plain text."
            )
        for side in SIDES:
            response = _closed(tokenizer, pair[side]) if is_text else pair[side]
            sequences[side].append(pair["prompt"] + response if "prompt" in pair else response)
        alike[None if is_text else repr((tools[place], kwargs[place]))].append(place)

    def encode(side: str, places: list[int]) -> list[list[int]]:
        inputs = [sequences[side][place] for place in places]
        if isinstance(inputs[0], str):
            return _encode_texts(tokenizer, inputs)
        return _encode_chats(tokenizer, inputs, _template_options(tools[places[0]], kwargs[places[0]]))

    def encode_or_name_the_row(side: str, places: list[int]) -> list[list[int]]:
        try:
            return encode(side, places)
        except Exception as error:
            if len(places) > 1:
                return [encode_or_name_the_row(side, [place])[0] for place in places]
            raise bad_row(dataset_name, rows[places[0]], side, f"cannot be tokenized: {error}") from error

    output: dict[str, list[Any]] = {}
    for side in SIDES:
        ids: dict[int, list[int]] = {}
        for places in alike.values():
            ids.update(zip(places, encode_or_name_the_row(side, places), strict=True))
        output[f"{side}_ids"] = [ids[place] for place in range(len(rows))]
    return output | sequences if keep_text else output
