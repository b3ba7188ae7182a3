"""Moves the series to another upstream release.

Git rebases a clone under `.series/`, one commit for each change. The checkout is only written once that has finished.
"""

import re
import shutil
import time
from functools import cached_property
from pathlib import Path

from . import SeriesError
from .checkout import Checkout
from .store import Clone, GitError
from .upstream import Upstream


class Rebase:
    def __init__(self, checkout: Checkout) -> None:
        self.checkout, self.folder = checkout, checkout.state / "rebase"
        self.pin = self.folder / ".git" / "upstream.txt"

    @cached_property
    def clone(self) -> Clone:
        return Clone(self.folder)

    def start(self, version: str) -> list[str]:
        checkout = self.checkout
        if self.pin.exists():
            raise SeriesError("A rebase is under way. Run `make rebase-continue` or `make rebase-abort`.")
        checkout.lay_out()
        checkout.require_saved()
        pin = Upstream.pin(version)
        shutil.rmtree(self.folder, ignore_errors=True)  # without a pin, it never got as far as a conflict
        (self.clone.git_dir / "objects" / "info" / "alternates").write_text(str(checkout.store.git_dir / "objects"))
        self.clone.git("update-ref", "refs/tags/old", checkout.store.recorded_commit())
        self.pin.write_text(pin, encoding="utf-8")
        Upstream(self.pin, checkout.state).extract(self.folder)
        self.clone.commit(f"TRL {version}")
        self.clone.git("tag", "new")
        return self._run("--empty=keep", "--onto", "new", f"old~{len(checkout.manifest.changes)}", "old")

    def resume(self) -> list[str]:
        self._require_under_way()
        edited = self.clone.text("diff", "--name-only", "HEAD").splitlines()  # staged or not
        if marked := [file for file in edited if _has_markers(self.folder / file)]:
            raise SeriesError(f"There are still conflict markers in {', '.join(map(self._shown, marked))}.")
        if not (self.folder / ".git" / "rebase-merge").exists():  # git is done, and writing the result was refused
            return self._finish()
        self.clone.git("add", "--update")
        return self._run("--continue")

    def abort(self) -> Path:
        """Returns the folder that keeps the conflicts resolved so far."""
        self._require_under_way()
        return self.folder.rename(self.folder.with_name(f"aborted-rebase-{time.time_ns()}"))

    def _require_under_way(self) -> None:
        if not self.pin.exists():
            raise SeriesError("No rebase is under way. Start one with `make rebase VERSION=<release>`.")

    def _shown(self, file: str) -> str:
        return (self.folder / file).relative_to(self.checkout.root).as_posix()

    def _conflicts(self) -> list[str]:
        return self.clone.text("diff", "--name-only", "--diff-filter=U").splitlines()

    def _run(self, *arguments: str) -> list[str]:
        try:
            self.clone.git("rebase", *arguments)
        except GitError:
            if not (files := self._conflicts()):
                raise
            raise SeriesError(
                f"{self.clone.text('log', '-1', '--format=%s', 'REBASE_HEAD')} conflicts with the new release in "
                f"{', '.join(map(self._shown, files))}. Resolve that there and run `make rebase-continue`, or run "
                "`make rebase-abort`. The patches are unchanged until the end."
            ) from None
        return self._finish()

    def _finish(self) -> list[str]:
        checkout = self.checkout
        checkout.require_saved()
        changes = checkout.manifest.changes
        if self.clone.text("log", "--reverse", "--format=%T", "old").split() != checkout.trees:
            raise SeriesError(
                "The patches have changed since this rebase began. Run `make rebase-abort`, and redo it."
            )
        checkout.store.git("fetch", str(self.folder), "HEAD")
        # Git drops a commit whose conflicts were all resolved in upstream's favour.
        rebased = dict(line.rsplit(" ", 1) for line in self.clone.text("log", "--format=%s %T", "new..").splitlines())
        if strays := rebased.keys() - {change.name for change in changes}:
            raise SeriesError(f"The commit {min(strays)!r} in {self._shown('')} is no change. Squash it into one.")
        trees = [self.clone.text("rev-parse", "new^{tree}")]
        for change in changes:
            trees.append(rebased.get(change.name, trees[-1]))
        absorbed = [
            change.name
            for change, before, after in zip(changes, trees, trees[1:], strict=False)
            if before == after and change.read_patch()[1]
        ]
        checkout.move_to(self.pin, trees)
        shutil.rmtree(self.folder)
        return absorbed


def _has_markers(file: Path) -> bool:
    return file.exists() and re.search(rb"(?m)^(<{7}|>{7}) ", file.read_bytes()) is not None
