"""Texts at which a completion ends. The token that completes one is the completion's last."""

from bisect import bisect_left
from typing import Any


_STOP_NAMES = ("stop_strings", "stop")  # transformers' and vLLM's


def check_stop_strings(args: Any) -> None:
    """Refuse stop strings that cannot work, and give the others the name that the run's backend knows."""
    for option in ("generation_kwargs", "generation_kwargs_eval"):
        kwargs = vars(args)[option]
        if not isinstance(kwargs, dict) or kwargs.keys().isdisjoint(_STOP_NAMES):
            continue
        strings = []
        for name in _STOP_NAMES:
            given = kwargs.get(name)
            given = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
            if not all(isinstance(string, str) and string for string in given):
                raise ValueError(
                    f"`{option}` has `{name}` {kwargs[name]!r}. Use a list of texts that are not empty, such as "
                    '["</answer>"].'
                )
            strings += given
        # vLLM looks for them in text without special tokens, unless it is told otherwise.
        own = {"stop": strings, "skip_special_tokens": False} if args.use_vllm else {"stop_strings": strings or None}
        vars(args)[option] = own | {name: value for name, value in kwargs.items() if name not in _STOP_NAMES}


class StopStrings:
    def __init__(self, tokenizer: Any, kwargs: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.strings = kwargs.get("stop_strings") or kwargs.get("stop") or []
        # A token is at least a byte. One more keeps a leading space, which some tokenizers drop from a text's start.
        self.most_tokens = max((len(string.encode()) for string in self.strings), default=0) + 1

    def count(self, ids: list[int]) -> int:
        text = self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return sum(map(text.count, self.strings))

    def cut(self, ids: list[int]) -> list[int]:
        """Up to the token that completes the first stop string."""
        return ids[: bisect_left(range(len(ids)), 1, key=lambda end: self.count(ids[:end]))] if self.strings else ids

    def end(self, ids: list[int]) -> bool:
        tail = ids[-self.most_tokens :]
        return bool(self.strings) and self.count(tail) > self.count(tail[:-1])
