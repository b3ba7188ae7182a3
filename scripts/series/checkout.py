"""A checkout of the fork: upstream's files laid out in `trl/`, and the edits made to them.

The store records what was last laid out. Whatever differs from that on disk is an unsaved edit. Every command works
out its whole result before it writes, so a failure leaves the checkout as it was.
"""

import shutil
import tempfile
import time
from functools import cached_property
from pathlib import Path

from . import SeriesError
from .manifest import MANIFEST, Manifest
from .store import GitError, Store
from .upstream import Upstream


class Checkout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.state = root / ".series"
        self.manifest = Manifest.read(root)
        self.upstream = Upstream(root / "upstream.txt", cache=self.state)
        self.store = Store(self.state / "git")

    @cached_property
    def trees(self) -> list[str]:
        """Plain upstream, then upstream after each change."""
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            self.upstream.extract(folder)
            trees = [self.store.snapshot(folder, _files_under(folder, "trl"))]
        for change in self.manifest.changes:
            try:
                trees.append(self.store.apply(change.read_patch()[1], trees[-1]))
            except GitError as error:
                raise SeriesError(
                    f"patches/{change.patch.name} does not apply to TRL {self.upstream.version} and the changes "
                    f"before it. Restore the patch from git, or correct it.\n{error}"
                ) from None
        for module in set(self.manifest.modules) & set(self.store.files(trees[-1])):
            raise SeriesError(f"{module} is upstream's file, so a patch holds its edits. Take it out of {MANIFEST}.")
        return trees

    @cached_property
    def _laid_out(self) -> str:
        # With no record, files that are already there are compared with the series, never taken as disposable.
        return self.store.recorded_tree() or self.trees[-1]

    @cached_property
    def _on_disk(self) -> str:
        # A deleted file is not an edit: it holds nothing, and is laid out again.
        return self.store.snapshot(self.root, self._present(self._laid_out), base=self._laid_out)

    def _present(self, tree: str) -> list[str]:
        return [file for file in self.store.files(tree) if (self.root / file).exists()]

    def unsaved_diff(self) -> bytes:
        return self.store.diff(self._laid_out, self._on_disk)

    def unsaved_files(self) -> list[str]:
        return self.store.differing_files(self._laid_out, self._on_disk)

    def _series_with_edits(self) -> str:
        try:
            return self.store.replay(self._laid_out, self._on_disk, onto=self.trees[-1])
        except GitError:
            raise SeriesError(
                f"The patches have changed in the same lines as your unsaved edits to "
                f"{', '.join(self.unsaved_files())}. Nothing was overwritten. `make discard` moves your edits into a "
                "file and lays out the new patches; then redo them from that file."
            ) from None

    def _differing_on_disk(self, tree: str) -> set[str]:
        return set(self.store.differing_files(self.store.snapshot(self.root, self._present(tree), base=tree), tree))

    def _refuse_overwriting(self, tree: str) -> None:
        for file in self._differing_on_disk(tree) - set(self.store.files(self._laid_out)):
            raise SeriesError(f"Upstream now has a file named {file}, which would overwrite yours. Rename yours.")

    def _write(self, tree: str) -> None:
        """Make upstream's files on disk equal `tree`, and record the series as what they were laid out from."""
        files, known = set(self.store.files(tree)), set(self.store.files(self._laid_out))
        self._refuse_overwriting(tree)
        (self.root / "trl").mkdir(exist_ok=True)
        ignored = ["trl/.gitignore", *sorted(files)]
        (self.root / "trl/.gitignore").write_text("".join(f"{file.removeprefix('trl')}\n" for file in ignored))
        self.store.write(tree, self.root, self._differing_on_disk(tree) | (files - set(self._present(tree))))
        for file in known - files:
            (self.root / file).unlink(missing_ok=True)
        names = [f"TRL {self.upstream.version}", *(change.name for change in self.manifest.changes)]
        self.store.record(zip(names, self.trees, strict=True))

    def lay_out(self) -> None:
        """Bring `trl/` up to date with the series, keeping unsaved edits."""
        self._write(self._series_with_edits())

    def save(self, name: str) -> list[str]:
        """Move all unsaved edits into one change's patch, and return the files that they were in."""
        position = self.manifest.position(name)
        changes, old, edited = self.manifest.changes, self.trees, self._series_with_edits()
        new = old[: position + 1]
        try:
            new.append(self.store.replay(old[-1], edited, onto=old[position + 1]))
            for later in range(position + 1, len(changes)):
                new.append(self.store.replay(old[later], old[later + 1], onto=new[-1]))
        except GitError:
            pass
        if len(new) != len(old) or new[-1] != edited:
            raise SeriesError(
                f"Your edits touch lines of a change that comes after {name}, so nothing was saved. Save them into "
                f"that change instead: {', '.join(change.name for change in changes[position + 1 :])}."
            )
        self._become(new)
        return self.store.differing_files(old[-1], edited)

    def move_to(self, pin: Path, trees: list[str]) -> None:
        """Take `trees` as the series, on the release that `pin` names."""
        self.upstream = Upstream(pin, cache=self.state)
        self._become(trees)
        shutil.copyfile(pin, self.root / "upstream.txt")

    def _become(self, trees: list[str]) -> None:
        self._refuse_overwriting(trees[-1])
        for change, before, after in zip(self.manifest.changes, trees, trees[1:], strict=False):
            change.write_diff(self.store.diff(before, after))
        self.trees = trees
        self._write(trees[-1])

    def discard(self) -> Path | None:
        """Lay the series out afresh, and return the file that the unsaved edits were moved into."""
        series, backup = self.trees[-1], None
        if diff := self.unsaved_diff():
            backup = self.state / f"discarded-{time.strftime('%Y%m%d-%H%M%S')}-{self._on_disk[:7]}.patch"
            backup.write_bytes(diff)
        self._write(series)
        return backup

    def require_saved(self) -> None:
        """Refuse anything in `trl/` that a fresh clone would not have."""
        if unsaved := self.unsaved_files():
            raise SeriesError(
                f"No patch holds your edits to {', '.join(unsaved)}. Keep them with `make save CHANGE=<name>`, see "
                "them with `make diff`, or set them aside with `make discard`."
            )
        known = {*self.store.files(self._laid_out), *self.manifest.modules}
        if strays := [file for file in _files_under(self.root, "trl") if file not in known and _is_source(file)]:
            raise SeriesError(f"No change lists {', '.join(strays)}. Add them to a change's `files` in {MANIFEST}.")

    def check(self) -> None:
        self.require_saved()
        if self._laid_out != self.trees[-1] or self._present(self._laid_out) != self.store.files(self._laid_out):
            raise SeriesError("trl/ is not laid out from the current patches. Run `make dev`.")
        listed = {change.patch for change in self.manifest.changes}
        for patch in set(self.root.glob("patches/*.patch")) - listed:
            raise SeriesError(f"patches/{patch.name} is never applied. List it in {MANIFEST}, or delete it.")
        for change in self.manifest.changes:
            if fields := change.unwritten_header_fields():
                raise SeriesError(f"Fill in {', '.join(fields)} in the header of patches/{change.patch.name}.")

    def build(self, folder: Path) -> None:
        """Write the finished `trl` package into `folder`."""
        self.require_saved()
        series = self.trees[-1]
        shutil.rmtree(folder / "trl", ignore_errors=True)  # an earlier build may hold files that have since gone
        folder.mkdir(parents=True, exist_ok=True)
        self.store.write(series, folder, self.store.files(series))
        for module in self.manifest.modules:
            (folder / module).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / module, folder / module)


def _files_under(root: Path, folder: str) -> list[str]:
    return sorted(path.relative_to(root).as_posix() for path in (root / folder).rglob("*") if path.is_file())


def _is_source(file: str) -> bool:
    """Whether `file` is something other than bytecode or an editor's leftover."""
    return not (Path(file).name.startswith((".", "#")) or file.endswith("~") or "/__pycache__/" in file)
