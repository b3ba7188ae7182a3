"""Feeds the rows of JSON files or tables to `datasets`, which caches or streams them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import ArrowBasedBuilder, DatasetInfo, Features, SplitGenerator
from datasets.builder import Key
from datasets.utils import tqdm
from filelock import FileLock

from .columns import as_arrow, column_types
from .json_rows import read_json
from .table_rows import has_quotes_as_text, read_table
from .text_files import Rows, unpacked


def load_text_files(
    paths_by_split: dict[str, list[str]], is_table: bool, cache: Path, split: str | None, streaming: bool
) -> Any:
    """`cache` is a folder for these files alone, as they are now."""
    files_by_split = {
        name: [file for path in paths for file in unpacked(path)] for name, paths in paths_by_split.items()
    }
    survey_file = cache / "survey.json"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "survey.lock"):  # one process surveys, and the others wait for it
        if not survey_file.exists():
            draft = cache / "survey.draft"
            draft.write_text(json.dumps(_survey(files_by_split, is_table)))
            draft.replace(survey_file)
    survey = json.loads(survey_file.read_text())
    reader = _Reader(is_table, survey["files_with_quotes_as_text"])
    builder = _Builder(files_by_split, reader, Features.from_dict(survey["features"]), cache)
    if streaming:
        return builder.as_streaming_dataset(split)
    builder.download_and_prepare()
    return builder.as_dataset(split)


@dataclass
class _Reader:
    is_table: bool
    files_with_quotes_as_text: list[str]

    def batches(self, file: str) -> Iterator[Rows]:
        batches = read_table(file, file in self.files_with_quotes_as_text) if self.is_table else read_json(file)
        return filter(None, batches)


def _survey(files_by_split: dict[str, list[str]], is_table: bool) -> dict[str, Any]:
    """What must be known before the first row is handed out, although the last row can change it."""
    unquoted = [file for files in files_by_split.values() for file in files if is_table and has_quotes_as_text(file)]
    features = column_types(_all_batches(files_by_split, _Reader(is_table, unquoted)), is_table)
    return {"features": features.to_dict(), "files_with_quotes_as_text": unquoted}


def _all_batches(files_by_split: dict[str, list[str]], reader: _Reader) -> Iterator[Rows]:
    first_file = None
    for split, files in files_by_split.items():
        has_rows = False
        with tqdm(desc=f"Checking {split} split", unit=" examples") as progress:
            for file in files:
                for rows in reader.batches(file):
                    if first_file is None:
                        first_file, columns = file, rows[0].keys()
                    if reader.is_table and rows[0].keys() != columns:
                        raise ValueError(
                            f"{file} has the columns {list(rows[0])}, but {first_file} has {list(columns)}. Give "
                            "every file the same column names on its first line."
                        )
                    has_rows = has_rows or any(rows)
                    progress.update(len(rows))
                    yield rows
        if not has_rows:
            raise ValueError(f"There are no rows in {', '.join(files) or split}. Add some, or leave the file out.")


class _Builder(ArrowBasedBuilder):
    def __init__(self, files_by_split: dict[str, list[str]], reader: _Reader, features: Features, cache: Path) -> None:
        self.files_by_split, self.reader, self.features = files_by_split, reader, features
        # A dataset's fingerprint comes from its name and `hash`, and not from its folder.
        super().__init__(cache_dir=str(cache), dataset_name="rows", hash=cache.name)

    def _info(self) -> DatasetInfo:
        return DatasetInfo(features=self.features)

    def _split_generators(self, dl_manager: Any) -> list[SplitGenerator]:
        return [SplitGenerator(split, {"files": files}) for split, files in self.files_by_split.items()]

    def _generate_tables(self, files: list[str]) -> Iterator[tuple[Key, pa.Table]]:
        for shard, file in enumerate(files):
            for index, rows in enumerate(self.reader.batches(file)):
                yield Key(shard, index), as_arrow(rows, self.features, self.reader.is_table)
