"""Loads `--dataset_name`, and checks that it has the splits that the run needs."""

from pathlib import Path
from typing import Any

from .loading import file_format, load_as_written


def load_named_dataset(script_args: Any, needs_test_split: bool) -> Any:
    """The splits of a dataset on the Hub, in a folder or in a file. A file is the training split."""
    name, train, test = script_args.dataset_name, script_args.dataset_train_split, script_args.dataset_test_split
    path = Path(name)
    if path.is_file() and needs_test_split:
        raise ValueError(
            f"Evaluation needs a {test!r} split, and {name} is a single file. Pass a folder with a train and a test "
            "file, such as train.jsonl and test.jsonl, or set `eval_strategy` to 'no'."
        )
    try:
        splits = load_as_written(name, script_args.dataset_config, streaming=script_args.dataset_streaming)
    except (OSError, ValueError) as error:
        if file_format(name) and not path.exists():
            raise FileNotFoundError(f"`dataset_name` is {name}, but there is no {path.absolute()}.") from error
        raise
    if path.is_file():
        return {train: splits["train"]}
    if train not in splits:
        raise ValueError(f"{name} has no {train!r} split. Set `dataset_train_split` to one of {list(splits)}.")
    if needs_test_split and test not in splits:
        raise ValueError(
            f"Evaluation needs a {test!r} split, and {name} has only {list(splits)}. Add one, name another in "
            "`dataset_test_split`, or set `eval_strategy` to 'no'."
        )
    return splits
