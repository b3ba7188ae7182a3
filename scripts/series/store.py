"""A private git directory, in which each state of upstream's files is a tree."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import SeriesError


class GitError(SeriesError):
    pass


class Store:
    def __init__(self, git_dir: Path) -> None:
        if shutil.which("git") is None:
            raise SeriesError("This fork applies its patches with git, which is not on the PATH. Install git.")
        git_dir.mkdir(parents=True, exist_ok=True)
        self.git_dir = git_dir
        # The user's settings (line endings, diff prefixes, signing) must not reach the patches.
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
            "GIT_DIR": str(git_dir),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "XDG_CONFIG_HOME": str(git_dir),
        }
        self._git("init", "--bare", "--initial-branch=series")

    def _git(self, *arguments: str, stdin: bytes = b"", cwd: Path | None = None) -> bytes:
        git = subprocess.run(
            ["git", *arguments], input=stdin, capture_output=True, env=self.environment, cwd=cwd or self.git_dir
        )
        if git.returncode != 0:
            raise GitError(git.stderr.decode(errors="replace").strip())
        return git.stdout

    def _object(self, *arguments: str) -> str:
        return self._git(*arguments).decode().strip()

    @contextmanager
    def _index(self, tree: str = "--empty") -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder:
            self.environment["GIT_INDEX_FILE"] = os.path.join(folder, "index")
            self._git("read-tree", tree)
            yield

    def snapshot(self, folder: Path, files: Iterable[str], base: str = "--empty") -> str:
        """The tree `base`, with `files` as they are in `folder`."""
        with self._index(base):
            # A wheel has no executable files, and some file systems mark every file as one.
            update = ("-c", "core.fileMode=false", "--work-tree=.", "update-index", "--add", "-z", "--stdin")
            self._git(*update, stdin=_null_separated(files), cwd=folder)
            return self._object("write-tree")

    def write(self, tree: str, folder: Path, files: Iterable[str]) -> None:
        with self._index(tree):
            checkout = ("--work-tree=.", "checkout-index", "--force", "-z", "--stdin")
            self._git(*checkout, stdin=_null_separated(files), cwd=folder)

    def apply(self, diff: bytes, tree: str, *options: str) -> str:
        """`tree` with `diff` applied. Git allows no fuzz: every line of context must match."""
        if not diff:
            return tree
        with self._index(tree):
            self._git("apply", "--cached", "--whitespace=nowarn", *options, stdin=diff)
            return self._object("write-tree")

    def replay(self, before: str, after: str, onto: str) -> str:
        """`onto`, with the edit from `before` to `after` merged in. Raises `GitError` on a conflict."""
        return self.apply(self.diff(before, after), onto, "--3way")

    def diff(self, before: str, after: str) -> bytes:
        return self._git("diff-tree", "--patch", "--abbrev=12", before, after)

    def files(self, tree: str) -> list[str]:
        return self._object("ls-tree", "-r", "-z", "--name-only", tree).split("\0")[:-1]

    def differing_files(self, before: str, after: str) -> list[str]:
        return self._object("diff-tree", "-r", "-z", "--name-only", before, after).split("\0")[:-1]

    def recorded_tree(self) -> str | None:
        """The last tree that `record` was given."""
        return self._object("for-each-ref", "--format=%(tree)", "refs/heads/series") or None

    def record(self, trees: Iterable[tuple[str, str]]) -> None:
        """Point the branch at one commit for each (message, tree)."""
        identity = ("-c", "user.name=series", "-c", "user.email=")
        commit = ""
        for message, tree in trees:
            parent = ("-p", commit) if commit else ()
            commit = self._object(*identity, "commit-tree", *parent, "-m", message, tree)
        self._git("update-ref", "refs/heads/series", commit)


def _null_separated(files: Iterable[str]) -> bytes:
    return "".join(f"{file}\0" for file in files).encode()
