"""Names the row of a prompt that cannot be trained on."""

from collections.abc import Callable
from typing import Any

from datasets import Dataset, IterableDataset

from ..row_checks import bad_row, misspelt_column, text_or_messages_fault


_BATCH = 1000

Tokenize = Callable[[list[Any]], tuple[list[list[int]], Any]]  # prompts -> (token IDs, images)


def context_length(config: Any, vllm_length: int | None = None) -> int | None:
    """The most tokens that a model takes, or `None` if it declares no limit."""
    config = config.get_text_config()
    length = getattr(config, "max_position_embeddings", None)  # configs differ, and some know it by an alias
    declared = config.to_dict()
    rope = declared.get("rope_parameters") or declared.get("rope_scaling") or {}
    # Scaled RoPE is often switched on without raising the declared length.
    if length and rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        length = max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return min((limit for limit in (length, vllm_length) if limit and limit > 0), default=None)


class PromptChecks:
    """
    Checks the `prompt` column of a trainer's datasets.

    Args:
        context (`int`, *optional*):
            Most tokens that the model takes.
        needs_column (`bool`, *optional*, defaults to `True`):
            Whether a dataset must have prompts. An environment can supply them.
        are_final (`bool`, *optional*, defaults to `True`):
            Whether the model gets the prompts as they are. An environment or a custom rollout may build others.
    """

    def __init__(self, context: int | None, needs_column: bool = True, are_final: bool = True) -> None:
        self.context, self.needs_column, self.are_final = context, needs_column, are_final
        self._passed: set[str] = set()  # fingerprints

    def checked(self, dataset: Any, name: str, tokenize: Tokenize) -> Any:
        """Check a dataset now, or return a stream that checks its rows as they are read."""
        if isinstance(dataset, dict):
            return {key: self.checked(each, key, tokenize) for key, each in dataset.items()}
        if not isinstance(dataset, Dataset | IterableDataset):
            return dataset
        if isinstance(dataset, Dataset) and dataset._fingerprint in self._passed:
            return dataset
        columns = list(next(iter(dataset), {"prompt": None}))
        if self.needs_column and "prompt" not in columns:
            similar = misspelt_column("prompt", columns) or "question"
            raise ValueError(
                f"The {name} dataset has no 'prompt' column, only {columns}. Rename the one with the prompts, for "
                f"example with `dataset.rename_column({similar!r}, 'prompt')`."
            )
        if not self.are_final:
            return dataset
        has_images = not {"image", "images"}.isdisjoint(columns)

        def check(prompts: list[Any], rows: list[int] | range) -> list[bool]:
            self._check(prompts, rows, name, has_images, tokenize)
            return [True] * len(prompts)

        if isinstance(dataset, IterableDataset):
            return dataset.filter(check, input_columns="prompt", batched=True, batch_size=_BATCH, with_indices=True)
        # A transform may be slow or random, so its prompts are left to `check_tokens`.
        if dataset.format["type"] != "custom":
            for index, batch in enumerate(dataset.select_columns("prompt").with_format(None).iter(_BATCH)):
                check(batch["prompt"], range(index * _BATCH, len(dataset)))
        self._passed.add(dataset._fingerprint)
        return dataset

    def _check(
        self, prompts: list[Any], rows: list[int] | range, name: str, has_images: bool, tokenize: Tokenize
    ) -> None:
        for place, prompt in enumerate(prompts):
            if fault := text_or_messages_fault(prompt) or _emptiness(prompt, has_images):
                raise bad_row(name, rows[place], "prompt", fault)
        texts = [] if has_images else [place for place, prompt in enumerate(prompts) if _is_text_only(prompt)]
        if self.context is None or not texts:
            return
        # A token is at least a byte, and one prompt's tokens bound what the template adds. So few need tokenizing.
        template = len(tokenize([prompts[texts[0]]])[0][0])
        for place in texts:
            if template + len(ascii(prompts[place])) >= self.context:
                if fault := self._length_fault(tokenize([prompts[place]])[0][0]):
                    raise bad_row(name, rows[place], "prompt", fault)

    def check_tokens(self, prompts: list[Any], prompt_ids: list[list[int]]) -> None:
        """Check a batch just before generation, when images and environments have added their tokens."""
        for prompt, ids in zip(prompts, prompt_ids, strict=True):
            if fault := self._length_fault(ids):
                raise ValueError(f"The prompt that starts {prompt!r:.200} {fault}. Correct or remove it.")

    def _length_fault(self, ids: list[int]) -> str | None:
        if len(ids) == 0:
            return "has no tokens"
        if self.context is not None and len(ids) >= self.context:
            return f"has {len(ids)} tokens, which leaves no room for a completion in a context of {self.context}"
        return None


def _is_text_only(prompt: Any) -> bool:
    return isinstance(prompt, str) or not any(isinstance(message.get("content"), list) for message in prompt)


def _emptiness(prompt: Any, has_images: bool) -> str | None:
    if prompt and has_images:
        return None
    contents = [prompt] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    return None if any(each.strip() if isinstance(each, str) else each for each in contents) else "is empty"
