"""Writes the files of `trl eval` beside whatever its folder holds already.

`Trainer` pushes no name that starts with an underscore to the Hub, so a later run there uploads no test prompts.
"""

import json
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from ..metrics.records import total_rewards
from .result import RECORD, Result


METRICS = "eval_results.json"
COMPLETIONS = "_eval_results.parquet"
_FILES = (RECORD, COMPLETIONS, METRICS)  # the last one marks a whole result
_ONLY_FOR_TRAINING = ("step", "advantage")


def save_result(result: Result, metrics: dict[str, Any], logged: Path, drafts: Path, output_dir: Path) -> Path:
    """Returns the folder that holds it. `logged` is the trainer's file of completions."""
    result.write(drafts / RECORD)
    _write_completions(result, logged, drafts / COMPLETIONS)
    (drafts / METRICS).write_text(json.dumps(metrics, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    folder = _claim(output_dir)
    for name in _FILES:
        (drafts / name).replace(folder / name)
    return folder


def _claim(output_dir: Path) -> Path:
    """Creating something is the test of a free place that holds against another run at the same time."""
    with suppress(FileExistsError):
        if not any(os.path.lexists(output_dir / name) for name in _FILES):
            (output_dir / RECORD).touch(exist_ok=False)
            return output_dir
    for number in count(2):
        with suppress(FileExistsError):
            (folder := output_dir / f"_eval_{number}").mkdir()
            break
    return folder


def _write_completions(result: Result, logged: Path, target: Path) -> None:
    prompts, generations, _ = result.rewards.shape
    totals = total_rewards(result.rewards.flatten(0, 1), torch.tensor(result.weights))
    added = {
        "prompt_index": pa.array(torch.arange(prompts).repeat_interleave(generations).numpy()),
        "total_reward": pa.array(totals.double().numpy()),
    }
    with pq.ParquetFile(logged) as source:
        kept = [name for name in source.schema_arrow.names if name not in _ONLY_FOR_TRAINING]
        schema = pa.schema([source.schema_arrow.field(name) for name in kept])
        for name, column in added.items():
            schema = schema.append(pa.field(f"eval/{name}" if name in kept else name, column.type))
        with pq.ParquetWriter(target, schema) as writer:
            start = 0
            for group in range(source.num_row_groups):
                rows = source.read_row_group(group).select(kept)
                columns = [*rows.columns, *(column.slice(start, len(rows)) for column in added.values())]
                writer.write_table(pa.Table.from_arrays(columns, schema=schema))
                start += len(rows)
