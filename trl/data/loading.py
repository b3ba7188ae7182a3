"""Finds a local dataset's files and splits as `datasets` does, and sends them to their reader."""

import glob
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.exceptions import DatasetGenerationError
from datasets.fingerprint import Hasher
from fsspec.utils import infer_compression

from .parquet_rows import within_row_limit
from .table_rows import SEPARATORS
from .text_dataset import load_text_files


logger = logging.getLogger(__name__)

# The names are those of `datasets`' own loaders.
_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}


def file_format(path: str) -> str | None:
    ending = Path(Path(path).stem if infer_compression(path) else path).suffix
    return _FORMATS.get(ending.lower())


def load_as_written(
    path: str,
    name: str | None = None,
    data_dir: str | None = None,
    data_files: Any = None,
    split: str | None = None,
    streaming: bool = False,
) -> Any:
    """As [`~datasets.load_dataset`], but it keeps the values of local files, and `path` may be one: a train split."""
    source = {"path": path, "name": name, "data_dir": data_dir, "data_files": data_files}
    wanted: dict[str, Any] = {"split": split, "streaming": streaming}
    declared: list[str] = []
    if os.path.isfile(path):
        kind, paths_by_split = file_format(path), {"train": [os.path.abspath(path)]}
        if kind is None:
            raise ValueError(f"Cannot read {path}: a dataset file must end in {', '.join(_FORMATS)}. Save it as one.")
        source = {"path": kind, "data_files": glob.escape(os.path.abspath(path))}
    elif os.path.isdir(path) or path in _FORMATS.values():
        kind, paths_by_split, declared = _find_files(source)
    else:
        return datasets.load_dataset(**source, **wanted)

    paths = [file for files in paths_by_split.values() for file in files]
    if kind not in _FORMATS.values() or not all(map(os.path.isfile, paths)):
        return datasets.load_dataset(**source, **wanted)
    if kind != "parquet" and not declared:
        readers = [module.read_bytes() for module in sorted(Path(__file__).parent.glob("*.py"))]
        cache = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "trl" / _version(paths_by_split, kind, readers)
        return load_text_files(paths_by_split, kind == "csv", cache, **wanted)
    wanted["description"] = _version(paths_by_split)  # any option becomes part of the cache's key
    if kind != "parquet":
        logger.warning(f"The card of {path} sets {declared}, so `datasets` reads it, and may convert values.")
        return datasets.load_dataset(**source, **wanted)
    try:
        loaded = within_row_limit(datasets.load_dataset(**source, **wanted), path)
    except (DatasetGenerationError, pa.ArrowInvalid) as error:
        cause = str(error.__cause__ or error).strip().rstrip(".")
        raise ValueError(f"Cannot read {path}: {cause}. Each file must be a whole Parquet file.") from error
    for rows in loaded.values() if isinstance(loaded, dict) else [loaded]:
        rows.info.download_checksums = {file: {} for file in paths}  # where `datasets` lists a dataset's sources
    return loaded


def _find_files(source: dict[str, Any]) -> tuple[str, dict[str, list[str]], list[str]]:
    """The format, each split's files, and the options for reading them that the folder's card sets."""
    # From a cache, a builder would take the types that an earlier load guessed, as if the card had declared them.
    with tempfile.TemporaryDirectory() as no_cache:
        builder = datasets.load_dataset_builder(**source, cache_dir=no_cache)
    options = vars(builder.config) | {"features": builder.info.features}
    defaults = vars(type(builder.config)())
    about_files = vars(datasets.BuilderConfig())
    declared = [
        option
        for option, value in options.items()
        if value != defaults.get(option)
        and option not in about_files
        and not (option in ("sep", "delimiter") and value in SEPARATORS)
    ]
    return builder.name, {str(split): list(files) for split, files in builder.config.data_files.items()}, declared


def _version(paths_by_split: dict[str, list[str]], *settings: Any) -> str:
    """`datasets` goes by a file's modification time, which copying can keep, and by nothing for a card's configs."""
    states = [
        (split, path, (status := os.stat(path)).st_size, status.st_mtime_ns, status.st_ctime_ns)
        for split, paths in paths_by_split.items()
        for path in paths
    ]
    return Hasher.hash(repr((states, settings)))
