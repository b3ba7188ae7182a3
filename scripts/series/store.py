"""Private git directories: a store in which each state of upstream's files is a tree, and scratch clones."""

import io
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from . import SeriesError


class GitError(SeriesError):
    pass


class _Git:
    def __init__(self, git_dir: Path, folder: Path) -> None:
        if shutil.which("git") is None:
            raise SeriesError("This fork applies its patches with git, which is not on the PATH. Install git.")
        folder.mkdir(parents=True, exist_ok=True)
        self.git_dir, self.folder = git_dir, folder
        # The user's settings (line endings, diff prefixes, signing) must not reach the patches.
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
            "GIT_DIR": str(git_dir),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "XDG_CONFIG_HOME": str(git_dir),
            "GIT_EDITOR": "true",
        }

    def git(self, *arguments: str, stdin: bytes = b"", cwd: Path | None = None) -> bytes:
        command = ["git", "-c", "user.name=series", "-c", "user.email=", *arguments]
        git = subprocess.run(command, input=stdin, capture_output=True, env=self.environment, cwd=cwd or self.folder)
        if git.returncode != 0:
            raise GitError(git.stderr.decode(errors="replace").strip())
        return git.stdout

    def text(self, *arguments: str) -> str:
        return self.git(*arguments).decode().strip()


class Clone(_Git):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder / ".git", folder)
        self.git("init", "--initial-branch=main")

    def commit(self, message: str) -> None:
        self.git("add", "--all")
        self.git("commit", "--message", message)


class Store(_Git):
    def __init__(self, git_dir: Path) -> None:
        super().__init__(git_dir, git_dir)
        self.git("init", "--bare", "--initial-branch=series")

    @contextmanager
    def _index(self, tree: str = "--empty") -> Iterator[None]:
        with tempfile.TemporaryDirectory() as folder:
            self.environment["GIT_INDEX_FILE"] = os.path.join(folder, "index")
            self.git("read-tree", tree)
            yield

    def snapshot(self, folder: Path, files: Iterable[str], base: str = "--empty") -> str:
        """The tree `base`, with `files` as they are in `folder`."""
        with self._index(base):
            # A wheel has no executable files, and some file systems mark every file as one.
            update = ("-c", "core.fileMode=false", "--work-tree=.", "update-index", "--add", "-z", "--stdin")
            self.git(*update, stdin=_null_separated(files), cwd=folder)
            return self.text("write-tree")

    def with_files(self, tree: str, contents: dict[str, bytes]) -> str:
        with tempfile.TemporaryDirectory() as folder:
            for file, content in contents.items():
                Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file).write_bytes(content)
            return self.snapshot(Path(folder), contents, base=tree)

    def lines(self, tree: str, file: str) -> list[bytes]:
        return io.BytesIO(self.git("cat-file", "blob", f"{tree}:{file}")).readlines()

    def write(self, tree: str, folder: Path, files: Iterable[str]) -> None:
        with self._index(tree):
            checkout = ("--work-tree=.", "checkout-index", "--force", "-z", "--stdin")
            self.git(*checkout, stdin=_null_separated(files), cwd=folder)

    def apply(self, diff: bytes, tree: str, *options: str) -> str:
        """`tree` with `diff` applied. Git allows no fuzz: every line of context must match."""
        if not diff:
            return tree
        with self._index(tree):
            self.git("apply", "--cached", "--whitespace=nowarn", *options, stdin=diff)
            return self.text("write-tree")

    def replay(self, before: str, after: str, onto: str) -> str:
        """`onto`, with the edit from `before` to `after` merged in. Raises `GitError` on a conflict."""
        return self.apply(self.diff(before, after), onto, "--3way")

    def diff(self, before: str, after: str) -> bytes:
        return self.git("diff-tree", "--patch", "--abbrev=12", before, after)

    def hunks(self, before: str, after: str, file: str) -> list[tuple[slice, slice]]:
        """The lines that each hunk removes from `before`, and those that it adds in `after`."""

        def span(start: str, count: str) -> slice:
            # Git numbers lines from 1, and gives an empty span the number of the line before it.
            first = int(start) - (count != "0")
            return slice(first, first + int(count or 1))

        diff = self.text("diff-tree", "--patch", "--unified=0", before, after, "--", file)
        headers = re.findall(r"(?m)^@@ -(\d+),?(\d*) \+(\d+),?(\d*) @@", diff)
        return [(span(*header[:2]), span(*header[2:])) for header in headers]

    def files(self, tree: str) -> list[str]:
        return self.text("ls-tree", "-r", "-z", "--name-only", tree).split("\0")[:-1]

    def differing_files(self, before: str, after: str) -> list[str]:
        return self.text("diff-tree", "-r", "-z", "--name-only", before, after).split("\0")[:-1]

    def recorded_commit(self) -> str:
        return self.text("rev-parse", "refs/heads/series")

    def recorded_tree(self) -> str | None:
        """The last tree that `record` was given."""
        return self.text("for-each-ref", "--format=%(tree)", "refs/heads/series") or None

    def record(self, trees: Iterable[tuple[str, str]]) -> None:
        """Point the branch at one commit for each (message, tree)."""
        commit = ""
        for message, tree in trees:
            parent = ("-p", commit) if commit else ()
            commit = self.text("commit-tree", *parent, "-m", message, tree)
        self.git("update-ref", "refs/heads/series", commit)


def _null_separated(files: Iterable[str]) -> bytes:
    return "".join(f"{file}\0" for file in files).encode()
