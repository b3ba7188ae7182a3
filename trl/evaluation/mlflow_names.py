"""MLflow takes neither `@` nor `^` in a key, and its callback would log pass@k and pass^k under one name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import MLflowCallback


_PASS_RATE = re.compile(r"/pass([@^])(?=\d+(_stderr)?$)")
_IN_WORDS = {"@": "/pass_at_", "^": "/pass_all_"}


class _Renaming(TrainerCallback):
    def __init__(self, callback: MLflowCallback) -> None:
        self.callback = callback

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        logs = kwargs.pop("logs")
        renamed = {_PASS_RATE.sub(lambda found: _IN_WORDS[found[1]], key): value for key, value in logs.items()}
        return self.callback.on_log(args, state, control, logs=renamed, **kwargs)


@contextmanager
def pass_rates_in_words(callbacks: list[Any]) -> Iterator[None]:
    """Log in here. The other callbacks get the keys as they are."""
    callbacks[:] = [_Renaming(each) if isinstance(each, MLflowCallback) else each for each in callbacks]
    try:
        yield
    finally:
        callbacks[:] = [each.callback if isinstance(each, _Renaming) else each for each in callbacks]
