"""Renders each distinct conversation once. A processor resizes and cuts up every image only to count its tokens."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from datasets.fingerprint import Hasher


def once_for_copies(processor: Any, images: Any) -> Callable[..., Mapping[str, Any]]:
    """Its `apply_chat_template`, for the tokens and their mask. Text alone is quicker to tokenize than to compare."""

    def apply_to_distinct(conversation: list[Any], **options: Any) -> Mapping[str, Any]:
        keys = list(map(Hasher.hash, conversation))
        distinct = dict(zip(keys, conversation, strict=True))
        places = {key: place for place, key in enumerate(distinct)}
        tokenized = processor.apply_chat_template(conversation=list(distinct.values()), **options)
        names = tokenized.keys() & {"input_ids", "attention_mask"}
        return {name: [copy.copy(tokenized[name][places[key]]) for key in keys] for name in names}

    return processor.apply_chat_template if images is None else apply_to_distinct
