"""Tells a whole checkpoint from an unfinished or damaged one, by its files' names, sizes, heads and tails.

`Trainer` writes its state last. A list of the files that a resume reads follows it, in checkpoints of this release.
"""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME


FILE_LIST = "trl_state/files.json"
UNFINISHED = f"it has no whole {TRAINER_STATE_NAME}"

_READ_BY_A_RESUME = re.compile(
    r"(?!training_args).*\.(safetensors|bin|pth?|distcp|metadata)"
    r"|latest|(adapter_)?config\.json|.*(_state|\.index)\.json"
)
_OF_ONE_PROCESS = re.compile(r"(rng_state_|trl_state/rollouts_)(\d+)(\.\w+)")
# With DeepSpeed and FSDP, these may be the only copy.
_WEIGHTS = ("*model*.safetensors*", "*/adapter_model.*", "*model*.bin*", "*/*model_states.pt", "*model_fsdp*/*.distcp")
_OPTIMIZER = ("optimizer*.pt", "optimizer*.bin", "optimizer*/*.distcp", "global_step*/*_states.pt")


def _sizes(folder: Path) -> dict[str, int]:
    files = [file for file in sorted(folder.rglob("*")) if _READ_BY_A_RESUME.fullmatch(file.name) and file.is_file()]
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def list_files(folder: Path) -> None:
    (folder / FILE_LIST).parent.mkdir(exist_ok=True)
    (folder / FILE_LIST).write_text(json.dumps({"format_version": 1, "sizes": _sizes(folder)}, indent=2))


def find_damage(folder: Path, sees_all_processes: bool) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    state, file_list = folder / TRAINER_STATE_NAME, folder / FILE_LIST
    if not state.is_file() or not (file_list.is_file() or _is_complete(state)):
        return UNFINISHED
    if not file_list.is_file():
        sizes = dict.fromkeys(_sizes(folder))
    elif _is_complete(file_list):
        sizes = json.loads(file_list.read_bytes())["sizes"]
    else:
        return f"{file_list} is incomplete"
    for name, size in sizes.items():
        if not (folder / name).is_file():
            return f"{folder / name} is missing"
        if not _is_complete(folder / name, size):
            return f"{folder / name} is incomplete"
    if not file_list.is_file():
        for name in _implied_files(folder, list(sizes), sees_all_processes):
            if not (folder / name).is_file():
                return f"{folder / name} is missing"
    return None


def _is_complete(file: Path, saved_size: int | None = None) -> bool:
    """Where a format shows its own end, that decides, so that a user may edit the file."""
    with file.open("rb") as opened:
        head = opened.read(4)
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, "numpy")
        elif file.suffix != ".distcp" and head == b"PK\x03\x04":  # what `torch.save` writes
            return zipfile.is_zipfile(file)
        else:  # a power cut can leave zeros, and a process may have no part of a sharded model
            has_head = file.suffix == ".distcp" or (len(head) == 4 and any(head))
            return has_head and saved_size in (None, file.stat().st_size)
    except (SafetensorError, ValueError):
        return False
    return True


def _implied_files(folder: Path, names: list[str], sees_all_processes: bool) -> Iterator[str]:
    """Without a list, the files that a checkpoint has tell which others it must have."""

    def has(*patterns: str) -> bool:
        return any(any(folder.glob(pattern)) for pattern in patterns)

    if not has(*_WEIGHTS):
        yield "adapter_model.safetensors" if has("adapter_config.json") else "model.safetensors"
    for index in folder.glob("*.index.json"):
        yield from json.loads(index.read_bytes())["weight_map"].values()
    if not has(*_OPTIMIZER, SCHEDULER_NAME, "rng_state*"):
        return  # `save_only_model`
    if not has(*_OPTIMIZER):
        yield "optimizer.pt"
    yield "latest" if has("global_step*/") else SCHEDULER_NAME
    yield from (f"{shards.parent.name}/.metadata" for shards in folder.glob("*/*.distcp"))
    if not has("rng_state*"):
        yield "rng_state.pth"
    of_one_process = list(filter(None, map(_OF_ONE_PROCESS.fullmatch, names)))
    if of_one_process and sees_all_processes:
        processes = max(max(int(found[2]) for found in of_one_process) + 1, 2 if has("rng_state_*") else 1)
        yield from (f"{found[1]}{process}{found[3]}" for found in of_one_process for process in range(processes))
