"""Run the tests that depend on the device, then the benchmark, and write all results to one file.

It needs the laid-out tree, and neither a network nor an installed `trl`.
"""

import argparse
import os
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch
from packaging.version import Version

from . import ROOT


TESTS = """
    bf16_parity share_prompts_scoring passes hybrids shared_images preference_sharing reward_sharing self_check
    grouped_generation own_cache tool_turns skip_zero_advantage resume_on_device
""".split()
CASES = "long short batch-1 lora batch-1-lora few-shot hybrid images tools rloo evaluation reward dpo fastest noise"


def _section(title: str, arguments: list[str], **variables: str) -> tuple[str, bool]:
    started, lines = time.perf_counter(), []
    variables |= {"HF_HUB_OFFLINE": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = [sys.executable, "-u", "-m", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    outcome = f"{'FAILED' if process.returncode else 'passed'} in {time.perf_counter() - started:.0f} s"
    return f"## {title}: {outcome}\n\n```\n{''.join(lines)}```\n\n", not process.returncode


def main() -> None:
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=", description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "gpu-check.md")
    parser.add_argument("--rehearse", action="store_true", help="on a CPU, with tiny models")
    options, for_benchmark = parser.parse_known_args()
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("error: PyTorch sees no GPU. ARGS=--rehearse runs the check on a CPU.")
    if not (ROOT / "trl/__init__.py").exists() or not any(ROOT.glob(".series/*.whl")):
        sys.exit("error: upstream is not laid out. Run `make dev` where there is a network, and copy the whole tree.")
    if missing := [name for name in ("accelerate", "datasets", "peft", "pytest", "PIL") if not find_spec(name)]:
        sys.exit(f"error: {sys.executable} lacks {', '.join(missing)}. Install them, or pass another PYTHON=.")

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "accelerate", "peft"))
    report, outcomes = f"# {device}\n\n{libraries}\n\n", []
    tests = ["pytest", "-q", "-rfEs", "--tb=short", "--show-capture=no", "--disable-warnings"]
    tests += ["--numprocesses=auto", "--maxprocesses=12"] if find_spec("xdist") else []
    if Version(version("transformers")) < Version("5.27"):  # in 5.17 at least, LFM2 falls back in scoring
        tests += ["-k", "not (lfm2 and (test_hybrids or test_preference_sharing))"]
    tests += [f"tests/test_{name}.py" for name in TESTS]
    benchmark = ["benchmarks.compare", "--size", "tiny" if options.rehearse else "large", "--cases", *CASES.split()]
    for title, arguments, variables in [
        ("Tests", tests, {"OMP_NUM_THREADS": "1"}),
        ("Benchmark", benchmark + for_benchmark, {}),
    ]:
        text, has_passed = _section(title, arguments, **variables)
        options.results.write_text(report := report + text, encoding="utf-8")
        outcomes.append(has_passed)
    print(f"The results are in {options.results}.")
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
