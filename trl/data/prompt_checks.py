"""Names the row of a prompt that cannot be trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from datasets import Dataset, IterableDataset
from datasets.fingerprint import Hasher

from ..models.context import context_length
from .row_checks import bad_row, misspelt_column, text_or_messages_fault


_BATCH = 1000
# Where a message's text meets the template, their tokens may fall differently.
_TOKENS_AT_THE_SEAMS = 4

Tokenize = Callable[[list[Any]], tuple[list[list[int]], Any]]  # prompts -> (token IDs, images)


@dataclass(frozen=True)
class Limit:
    """The context of a model that will read the prompts."""

    context: int | None
    tokenize: Callable[[list[Any]], list[list[int]]]
    owner: str = "the model"

    def fault(self, ids: list[int]) -> str | None:
        if len(ids) == 0:
            return "has no tokens"
        if self.context is not None and len(ids) >= self.context:
            return (
                f"has {len(ids)} tokens, which leaves no room for a completion in a context of {self.context}, that "
                f"of {self.owner}"
            )
        return None

    def first_fault(self, prompts: dict[int, Any]) -> tuple[int, str] | None:
        """A token is at least a byte, and a template adds the same to prompts of one shape, so few need tokenizing."""
        if self.context is None:
            return None
        added_by_shape: dict[Any, int] = {}
        doubtful = {}
        for row, prompt in prompts.items():
            shape, size = _shape_and_size(prompt)
            if shape not in added_by_shape:
                added_by_shape[shape] = len(self.tokenize([_emptied(prompt)])[0])
            if added_by_shape[shape] + size >= self.context:
                doubtful[row] = prompt
        for is_text in (True, False):
            alike = {row: prompt for row, prompt in doubtful.items() if isinstance(prompt, str) == is_text}
            for row, ids in zip(alike, self.tokenize(list(alike.values())) if alike else [], strict=True):
                if fault := self.fault(ids):
                    return row, fault
        return None


class PromptChecks:
    """
    Checks the `prompt` column of a trainer's datasets.

    Args:
        args ([`GRPOConfig`] or [`RLOOConfig`]):
            Configuration of the run.
        model (`torch.nn.Module`):
            Model being trained.
        tokenize (`Callable`):
            The trainer's way from prompts to their token IDs and images.
        rollout_func (`Callable`, *optional*):
            The user's, which may build other prompts than the dataset's.
        environment (*optional*):
            The user's factory. An environment may add to the prompts, or supply them.
    """

    def __init__(
        self, args: Any, model: Any, tokenize: Tokenize, rollout_func: Any = None, environment: Any = None
    ) -> None:
        is_colocated = args.use_vllm and args.vllm_mode == "colocate"
        context = context_length(model, args.vllm_max_model_length if is_colocated else None)
        self.limits = [Limit(context, lambda prompts: tokenize(prompts)[0])]  # the policy's, then any others
        self.needs_column, self.are_final = environment is None, environment is None and rollout_func is None
        self.column_checks: list[Callable[[list[str], str], None]] = []  # each takes the columns and a dataset's name
        self._passed: set[str] = set()  # fingerprints

    def for_training(self, train_dataset: Any, eval_dataset: Any, eval_strategy: str) -> Any:
        """The checked `train_dataset`. Evaluation's prompts are checked now too, rather than hours into training."""
        checked = self.checked(train_dataset, "train")
        if eval_strategy != "no":
            self.checked(eval_dataset, "eval")
        return checked

    def checked(self, dataset: Any, name: str) -> Any:
        """Check a dataset now, or return a stream that checks its rows as they are read."""
        if isinstance(dataset, dict):
            return {key: self.checked(each, key) for key, each in dataset.items()}
        if not isinstance(dataset, Dataset | IterableDataset):
            return dataset
        if isinstance(dataset, Dataset) and dataset._fingerprint in self._passed:
            return dataset
        first = next(iter(dataset), None)
        columns = list(first or ["prompt"])
        if self.needs_column and "prompt" not in columns:
            similar = misspelt_column("prompt", columns) or "question"
            raise ValueError(
                f"The {name} dataset has no 'prompt' column, only {columns}. Rename the one with the prompts, for "
                f"example with `dataset.rename_column({similar!r}, 'prompt')`."
            )
        for check_columns in self.column_checks if first is not None else []:
            check_columns(columns, name)
        if not self.are_final or first is None:
            return dataset
        has_images = not {"image", "images"}.isdisjoint(columns)

        def check(prompts: list[Any], rows: list[int]) -> list[bool]:
            self._check(dict(zip(rows, prompts, strict=True)), name, has_images)
            return [True] * len(prompts)

        options = {"input_columns": "prompt", "batched": True, "batch_size": _BATCH, "with_indices": True}
        if isinstance(dataset, IterableDataset):
            return dataset.filter(check, **options)
        # A transform may be slow or random, so its prompts are left to `check_tokens`.
        if dataset.format["type"] != "custom":
            prompts = dataset.select_columns("prompt").with_format(None)
            check(prompts[:1]["prompt"], [0])
            # A filter shows its progress, and `datasets` remembers that a stored dataset has passed it.
            fingerprint = self._fingerprint(prompts, has_images)
            prompts.filter(check, **options, new_fingerprint=fingerprint, desc=f"Checking {name} prompts")
        self._passed.add(dataset._fingerprint)
        return dataset

    def _fingerprint(self, prompts: Dataset, has_images: bool) -> str:
        """The tokens of one prompt stand for a tokenizer, its template and the tools."""
        first = prompts[0]["prompt"]
        is_measured = _is_text_only(first) and not has_images
        limits = [(limit.context, is_measured and limit.tokenize([first])) for limit in self.limits]
        return Hasher.hash(("prompt checks", prompts._fingerprint, limits))

    def _check(self, prompts: dict[int, Any], name: str, has_images: bool) -> None:
        for row, prompt in prompts.items():
            if fault := text_or_messages_fault(prompt) or _emptiness(prompt, has_images):
                raise bad_row(name, row, "prompt", fault)
        texts = {} if has_images else {row: prompt for row, prompt in prompts.items() if _is_text_only(prompt)}
        for limit in self.limits:
            if found := limit.first_fault(texts):
                raise bad_row(name, found[0], "prompt", found[1])

    def check_tokens(self, prompts: list[Any], prompt_ids: list[list[int]]) -> None:
        """Check a batch just before generation, when images and environments have added their tokens."""
        for prompt, ids in zip(prompts, prompt_ids, strict=True):
            if fault := self.limits[0].fault(ids):
                raise ValueError(f"The prompt that starts {prompt!r:.200} {fault}. Correct or remove it.")


def _shape_and_size(prompt: Any) -> tuple[Any, int]:
    """The roles of a conversation, and the most tokens that all else in it can make."""
    if isinstance(prompt, str):
        return None, len(prompt.encode()) + _TOKENS_AT_THE_SEAMS
    parts = (part for message in prompt for key, part in message.items() if key != "role" and part is not None)
    size = sum(len(str(part).encode()) + _TOKENS_AT_THE_SEAMS for part in parts)
    return tuple(message["role"] for message in prompt), size


def _emptied(prompt: Any) -> Any:
    return "a" if isinstance(prompt, str) else [message | {"content": "a"} for message in prompt]


def _is_text_only(prompt: Any) -> bool:
    return isinstance(prompt, str) or not any(isinstance(message.get("content"), list) for message in prompt)


def _emptiness(prompt: Any, has_images: bool) -> str | None:
    if prompt and has_images:
        return None
    contents = [prompt] if isinstance(prompt, str) else [message.get("content") for message in prompt]
    return None if any(each.strip() if isinstance(each, str) else each for each in contents) else "is empty"
