"""Upstream with only some of the changes.

Each patch is written on top of all before it, so its context holds lines of changes that it does not need, and git
takes two insertions at one place for a conflict. Here every line that a file ever had is kept in order, with the
change that added it and the one that removed it, so any set of changes can be read off.
"""

import ast
from dataclasses import dataclass

from . import SeriesError
from .checkout import Checkout
from .manifest import MANIFEST


@dataclass
class _Line:
    text: bytes
    added_by: str | None
    removed_by: str | None = None


def _help_lines(source: bytes) -> set[int]:
    numbers: set[int] = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Expr(value=ast.Constant(value=str())) | ast.keyword(arg="metadata"):
                numbers.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return numbers


class Subsets:
    def __init__(self, checkout: Checkout) -> None:
        self.store, trees = checkout.store, checkout.trees
        self.plain = trees[0]
        self.files: dict[str, list[_Line]] = {}
        for change, before, after in zip(checkout.manifest.changes, trees, trees[1:], strict=False):
            for file in self.store.differing_files(before, after):
                self._weave(change.name, file, before, after)

    def _weave(self, name: str, file: str, before: str, after: str) -> None:
        if file not in self.files:
            self.files[file] = [_Line(text, None) for text in self.store.lines(before, file)]
        lines, new = self.files[file], self.store.lines(after, file)
        places = [place for place, line in enumerate(lines) if line.removed_by is None]
        for removed, added in reversed(self.store.hunks(before, after, file)):
            for place in places[removed]:
                lines[place].removed_by = name
            end = places[removed.stop - 1] + 1 if removed.stop else 0
            lines[end:end] = [_Line(text, name) for text in new[added]]

    def added_lines(self, name: str) -> int:
        """How many lines the change adds to upstream's files, docstrings and help texts aside."""
        count = 0
        for file, lines in self.files.items():
            present = [line for line in lines if line.removed_by is None]
            texts = _help_lines(b"".join(line.text for line in present)) if file.endswith(".py") else set()
            count += sum(line.added_by == name for number, line in enumerate(present, 1) if number not in texts)
        return count

    def tree(self, names: list[str]) -> str:
        chosen, contents = {None, *names}, {}
        for file, lines in self.files.items():
            for line in lines:
                if line.removed_by in names and line.added_by not in chosen:
                    raise SeriesError(
                        f"{line.removed_by} edits a line that {line.added_by} adds to {file}: "
                        f"{line.text.decode().strip()!r}. Add {line.added_by} to its `needs` in {MANIFEST}."
                    )
            kept = (line.text for line in lines if line.added_by in chosen and line.removed_by not in names)
            contents[file] = b"".join(kept)
        return self.store.with_files(self.plain, contents)
