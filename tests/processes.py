"""Calls a function of the tests in fresh processes."""

import gc
import os
import pickle
import subprocess
import sys
from pathlib import Path

import torch


def run_elsewhere(function, jobs, folder, processes=1):
    """`[function(**job) for job in jobs]` from each process. A `trl` package in `folder` is the one imported."""
    (folder / "jobs.pickle").write_bytes(pickle.dumps((function, jobs)))
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    subprocess.run(
        [sys.executable, *(launch if processes > 1 else []), "-m", "tests.processes"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{Path(__file__).parents[1]}"},
        check=True,
        timeout=900,
    )
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(processes)]


if __name__ == "__main__":
    function, jobs = pickle.loads(Path("jobs.pickle").read_bytes())
    gc.freeze()  # as in `conftest.py`
    results = [function(**job) for job in jobs]
    Path(f"rank{os.environ.get('RANK', 0)}.pickle").write_bytes(pickle.dumps(results))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        os._exit(0)  # gloo sometimes aborts while the interpreter shuts down
