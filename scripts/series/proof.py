"""Proves that each change stands as a pull request of its own, by applying its export to plain upstream."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import SeriesError
from .export import PullRequests
from .manifest import Change
from .pages import CONTENTS, END_OF_GUIDES
from .store import Clone, GitError


_PYTEST_PASSED, _PYTEST_FAILED = 0, 1  # any other code means that the tests did not run
_PYTEST_OPTIONS = ["--quiet", "--exitfirst", "--tb=short", "--show-capture=no", "--disable-warnings"]
_RUFF_SETTINGS = Path(__file__).with_name("upstream_ruff.toml")


class _Trial:
    """Has read all that it needs from the store, so that trials can run side by side."""

    def __init__(self, pull_requests: PullRequests, change: Change, folder: Path, run_tests: bool) -> None:
        self.change, self.run_tests, store = change, run_tests, pull_requests.store
        stack = pull_requests.checkout.manifest.with_needs(change)
        self.folder, self.alone = folder, Clone(folder / "alone")
        store.write(pull_requests.subsets.plain, self.alone.folder, store.files(pull_requests.subsets.plain))
        (self.alone.folder / CONTENTS).parent.mkdir(parents=True, exist_ok=True)
        (self.alone.folder / CONTENTS).write_text(f"- sections:\n{END_OF_GUIDES}", encoding="utf-8")
        self.alone.commit("upstream")
        self.commits = list(pull_requests.commits(change).values())
        edited = store.differing_files(pull_requests.tree(stack[:-1], stack[:-1]), pull_requests.tree(stack, stack))
        self.edited = [file for file in edited if file.endswith(".py")]

        # Its modules stay, so that the tests fail over what the trainers do and not over an import.
        self.counterexamples = {}
        if change.read_patch()[1]:
            self.counterexamples["without its patch"] = pull_requests.tree(stack[:-1], stack)
        if change.fault.exists():
            faulty = store.apply(change.fault.read_bytes(), pull_requests.tree(stack, stack))
            self.counterexamples["with the fault put back"] = faulty
        if not self.counterexamples:
            raise SeriesError(f"{change.name} only adds tests, so patches/faults/{change.fault.name} must exist.")
        for name, tree in self.counterexamples.items() if run_tests else ():
            (folder / name).mkdir()
            store.write(tree, folder / name, store.files(tree))

    def _findings(self) -> Counter[str]:
        if not (files := [file for file in self.edited if (self.alone.folder / file).exists()]):
            return Counter()

        def ruff(*arguments: str) -> str:
            command = [sys.executable, "-m", "ruff", *arguments, *files, "--no-cache", "--config", str(_RUFF_SETTINGS)]
            result = subprocess.run(command, cwd=self.alone.folder, capture_output=True, text=True)
            if not result.stdout:
                raise SeriesError(f"ruff did not run: {result.stderr.strip()}")
            return result.stdout

        found = json.loads(ruff("check", "--output-format=json"))
        found += json.loads(ruff("format", "--check", "--output-format=json"))
        return Counter(f"{os.path.relpath(each['filename'], self.alone.folder)}: {each['message']}" for each in found)

    def _test(self, folder: Path, expected: int) -> str | None:
        (folder / "tests" / "__init__.py").touch()  # upstream has one
        result = subprocess.run(
            [sys.executable, "-m", "pytest", *_PYTEST_OPTIONS, *self.change.tests],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(folder), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        return None if result.returncode == expected else (result.stdout + result.stderr)[-3000:]

    def problems(self) -> Iterator[str]:
        try:
            for commit in self.commits[:-1]:
                self.alone.git("am", stdin=commit)
            before = self._findings()
            self.alone.git("am", stdin=self.commits[-1])
        except GitError as error:
            yield f"does not apply: {error}"
            return
        for finding in self._findings() - before:
            yield f"adds a ruff finding: {finding}"
        if not self.change.tests:
            yield "lists no tests/test_*.py"
        elif self.run_tests:
            if output := self._test(self.alone.folder, _PYTEST_PASSED):
                yield f"does not pass its tests with only the changes that it needs:\n{output}"
            for name in self.counterexamples:
                if output := self._test(self.folder / name, _PYTEST_FAILED):
                    yield f"has no test that runs and fails {name}:\n{output}"


def prove(pull_requests: PullRequests, changes: list[Change], run_tests: bool) -> None:
    failed = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        trials = [_Trial(pull_requests, change, Path(folder, change.name).resolve(), run_tests) for change in changes]
        results = pool.map(lambda trial: list(trial.problems()), trials)
        for change, problems in zip(changes, results, strict=True):
            for line in problems or ["stands alone" if run_tests else "applies alone, with no new ruff finding"]:
                print(change.name, line, flush=True)
            if problems:
                failed.append(change.name)
    if failed:
        raise SeriesError(f"Not ready to go upstream: {', '.join(failed)}.")
