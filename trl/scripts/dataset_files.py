"""Lets `--dataset_name` be one local file, read as it is written."""

import csv
import glob
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from datasets import Dataset, Features, Value, load_dataset
from datasets.exceptions import DatasetGenerationError

from ..row_checks import bad_row


_KNOWN_COLUMNS = ("prompt", "chosen", "rejected", "margin", "solution")
_SERIALIZED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def load_named_dataset(script_args: Any, needs_test_split: bool) -> Any:
    """The splits of a dataset on the Hub, in a folder or in a file. A file is the training split."""
    name, streaming = script_args.dataset_name, script_args.dataset_streaming
    file = Path(name)
    read = _READERS.get(file.suffix.lower())
    if not file.is_file():
        try:
            return load_dataset(name, name=script_args.dataset_config, streaming=streaming)
        except (OSError, ValueError) as error:
            if read and not file.exists():
                raise FileNotFoundError(f"`dataset_name` is {name}, but there is no {file.absolute()}.") from error
            raise
    if read is None:
        raise ValueError(f"Cannot read {name}: a dataset file must end in {', '.join(_READERS)}. Save it as one.")
    if needs_test_split:
        raise ValueError(
            f"Evaluation needs a {script_args.dataset_test_split!r} split, and {name} is a single file. Pass a folder "
            f"with train{file.suffix} and test{file.suffix}, or set `eval_strategy` to 'no'."
        )
    if file.stat().st_size == 0:
        raise ValueError(f"{name} is empty.")
    try:
        dataset = read(
            file, {"data_files": glob.escape(str(file.absolute())), "split": "train", "streaming": streaming}
        )
    except (DatasetGenerationError, ValueError, TypeError, csv.Error) as error:
        cause = str(error.__cause__ or error).strip().rstrip(".")
        raise ValueError(f"Cannot read {name}: {cause}. The file must be {_FORMS[read]}.") from error
    return {script_args.dataset_train_split: dataset}


def _read_parquet(file: Path, options: dict[str, Any]) -> Any:
    return load_dataset("parquet", **options)


def _read_json(file: Path, options: dict[str, Any]) -> Any:
    dataset = load_dataset("json", **options)
    features = dataset.features or dataset._resolve_features().features
    if "Value('timestamp" not in repr(features):
        return dataset
    # Arrow has taken text such as "2024-01-31" for a timestamp, and has no option against it.
    text = file.read_text(encoding="utf-8-sig").strip()
    rows = json.loads(text) if text.startswith("[") else [json.loads(row) for row in text.split("\n") if row.strip()]
    dataset = Dataset.from_dict(
        {name: [row.get(name) for row in rows] for name in features}, on_mixed_types="use_json"
    )
    return dataset.to_iterable_dataset() if options["streaming"] else dataset


def _read_table(file: Path, options: dict[str, Any]) -> Any:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        first_line = next((line for line in lines if line.strip()), "")
    separator = max(",;\t|", key=first_line.count)
    is_spaced = f"{separator} " in first_line  # typed as "a, b"
    names = next(csv.reader([first_line], delimiter=separator, skipinitialspace=is_spaced))
    header = [name.lower() if name.lower() in _KNOWN_COLUMNS else name for name in map(str.strip, names)]
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"several columns are named {repeated[0]!r}")
    # The header is read as a row too. Otherwise pandas shifts or cuts a longer row, where now it refuses it.
    places = [str(place) for place in range(len(header))]
    features = Features(dict.fromkeys(places, Value("string")))
    options |= {"sep": separator, "skipinitialspace": is_spaced, "header": None, "names": places, "na_filter": False}
    table = load_dataset("csv", features=features, **options)
    table = table.filter(lambda cells, row: row > 0 and any(map(str.strip, cells.values())), with_indices=True)
    if next(iter(table), None) is None:
        raise ValueError("it has no rows below its column names")
    return table.map(_table_row, with_indices=True, fn_kwargs={"header": header}, remove_columns=places)


def _table_row(cells: Any, index: int, header: list[str]) -> dict[str, Any]:
    """Cells stay text, so that "007" and "NA" survive. Only a margin has to be a number."""
    row: dict[str, Any] = {name: cells[str(place)] for place, name in enumerate(header) if name}
    for name in row.keys() & {"prompt", "chosen", "rejected"}:
        if _SERIALIZED_MESSAGES.match(row[name]):
            raise bad_row("train", index, name, "holds a conversation, which needs a JSONL or Parquet file")
    if row.get("chosen") == row.get("rejected") == "":  # such as a line of totals
        raise bad_row("train", index, "chosen", "is empty, and so is 'rejected'")
    if "margin" in row:
        try:
            row["margin"] = float(row["margin"])
        except ValueError:
            raise bad_row("train", index, "margin", f"is {row['margin']!r}, not a number such as 1.5") from None
    return row


_READERS = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
}
_FORMS = {
    _read_json: "UTF-8, with one JSON object on each line or one list of them",
    _read_table: "UTF-8, with the column names on its first line, and quotes around a cell that holds the separator",
    _read_parquet: "a whole Parquet file",
}
