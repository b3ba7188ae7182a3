"""Writes each change as a pull request: commits that `git am` takes in a clone of upstream, and a description."""

import re
from itertools import takewhile
from pathlib import Path

from .checkout import Checkout
from .manifest import Change
from .pages import contents_patch, without_dead_links
from .subsets import Subsets


class PullRequests:
    def __init__(self, checkout: Checkout) -> None:
        checkout.require_saved()
        self.checkout, self.store, self.subsets = checkout, checkout.store, Subsets(checkout)
        self._trees: dict[tuple[tuple[str, ...], ...], str] = {}
        # Upstream wants its notice at the top of every Python file.
        opening = self.store.lines(self.subsets.plain, "trl/__init__.py")
        self.notice = b"".join([*takewhile(lambda line: line.startswith(b"#"), opening)])

    def _placed(self, file: str, beside: list[str]) -> tuple[str, bytes]:
        content = (self.checkout.root / file).read_bytes()
        if file.startswith("docs/"):
            content = without_dead_links(content.decode(), beside).encode()
        if file.endswith(".py") and self.notice:
            content = self.notice + b"\n" + content
        return re.sub(r"^docs/", "docs/source/", file), content

    def tree(self, patched: list[Change], with_files_of: list[Change]) -> str:
        key = tuple(tuple(change.name for change in changes) for changes in (patched, with_files_of))
        if key not in self._trees:
            self._trees[key] = self._build(patched, with_files_of)
        return self._trees[key]

    def _build(self, patched: list[Change], with_files_of: list[Change]) -> str:
        files: dict[str, bytes] = {}
        so_far: list[str] = []
        for change in with_files_of:
            so_far += change.files
            files |= dict(self._placed(file, so_far) for file in change.files)
        return self.store.with_files(self.subsets.tree([change.name for change in patched]), files)

    def _entries(self, change: Change) -> bytes:
        pages = {file: (self.checkout.root / file).read_text(encoding="utf-8") for file in change.pages}
        return contents_patch(pages).encode()

    def commits(self, change: Change) -> dict[str, bytes]:
        """By file name, the commits of what `change` needs, and then its own."""
        stack = self.checkout.manifest.with_needs(change)
        trees = [self.tree(stack[:count], stack[:count]) for count in range(len(stack) + 1)]
        return {
            f"{number:04}-{each.name}.patch": b"".join(
                [each.read_patch()[0], self._entries(each), self.store.diff(trees[number - 1], trees[number])]
            )
            for number, each in enumerate(stack, 1)
        }

    def description(self, change: Change) -> str:
        subject = change.header_field("Subject").removeprefix("[PATCH] ")
        needs = [f"`{each.name}`" for each in self.checkout.manifest.with_needs(change)[:-1]]
        base = f"TRL {self.checkout.upstream.version}" + (f", after {', '.join(needs)}" if needs else "")
        pages = [f"`{self._placed(file, [])[0]}`" for file in change.pages]
        sections = {
            "Why": change.header_field("Why"),
            "Defaults that change": change.header_field("Defaults"),
            "Related": change.header_field("Upstream"),
            "Base": f"It applies to {base}.",
            "Tests": f"`pytest {' '.join(change.tests)}`",
            "Docs": f"{', '.join(pages)}, listed under the how-to guides." if pages else "No new page.",
            "Authorship": "A language model wrote this change: its code, its tests, its docs and this description.",
        }
        body = (f"## {title}\n\n{text}\n" for title, text in sections.items())
        return "\n".join([f"# {subject}\n", *body])

    def write(self, changes: list[Change], folder: Path) -> None:
        for change in changes:
            files = self.commits(change) | {"PULL_REQUEST.md": self.description(change).encode()}
            own = folder / change.name
            own.mkdir(parents=True, exist_ok=True)
            for stale in own.glob("[0-9][0-9][0-9][0-9]-*.patch"):
                stale.unlink()
            for name, content in files.items():
                (own / name).write_bytes(content)
