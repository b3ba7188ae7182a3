"""The list of changes, and their patch files."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

from . import SeriesError


MANIFEST = "patches/series.toml"
HEADER_FIELDS = ("Why", "Defaults", "Upstream", "Drop-when")
PLACEHOLDER = "TODO"


@dataclass(frozen=True)
class Change:
    name: str
    needs: list[str]
    files: list[str]
    patch: Path

    @property
    def pages(self) -> list[str]:
        return [file for file in self.files if file.startswith("docs/")]

    @property
    def tests(self) -> list[str]:
        return [file for file in self.files if file.startswith("tests/test_")]

    @property
    def fault(self) -> Path:
        """A diff that breaks what the change's tests pin, where upstream has it right already."""
        return self.patch.parent / "faults" / self.patch.name

    def read_patch(self) -> tuple[bytes, bytes]:
        """The patch's header, and its diff."""
        header, *diff = re.split(rb"(?m)^(?=diff --git )", self.patch.read_bytes(), maxsplit=1)
        return header, b"".join(diff)

    def write_diff(self, diff: bytes) -> None:
        header, _ = self.read_patch()
        draft = self.patch.with_suffix(".draft")
        draft.write_bytes(header + diff)
        draft.replace(self.patch)

    def header_field(self, field: str) -> str:
        """Its text on one line, or nothing if the header lacks it."""
        found = re.search(rf"(?m)^{field}:(.*(?:\n .*)*)", self.read_patch()[0].decode())
        return " ".join(found[1].split()) if found else ""

    def unwritten_header_fields(self) -> list[str]:
        texts = {field: self.header_field(field) for field in ("Subject", *HEADER_FIELDS)}
        return [field for field, text in texts.items() if not text or PLACEHOLDER in text]


@dataclass(frozen=True)
class Manifest:
    root: Path
    fork: int
    changes: list[Change]

    @classmethod
    def read(cls, root: Path) -> "Manifest":
        try:
            table = tomllib.loads((root / MANIFEST).read_text(encoding="utf-8"))
            changes = [
                Change(entry["name"], entry["needs"], entry["files"], root / "patches" / f"{entry['name']}.patch")
                for entry in table.get("change", [])
            ]
            manifest = cls(root, table["fork"], changes)
        except tomllib.TOMLDecodeError as error:
            raise SeriesError(f"{MANIFEST} is not valid TOML: {error}") from None
        except KeyError as error:
            raise SeriesError(f"{MANIFEST} lacks the key {error}. Its opening comment lists the keys.") from None
        manifest._validate()
        return manifest

    def _validate(self) -> None:
        earlier: set[str] = set()
        for change in self.changes:
            if change.name in earlier:
                raise SeriesError(f"{MANIFEST} lists {change.name} twice. Remove one entry.")
            for need in set(change.needs) - earlier:
                raise SeriesError(f"{change.name} needs {need}, so {MANIFEST} must list {need} before it.")
            for file in [f"patches/{change.patch.name}", *change.files]:
                if not (self.root / file).is_file():
                    raise SeriesError(f"{file} is missing. Restore it, or correct {change.name} in {MANIFEST}.")
            earlier.add(change.name)

    @property
    def files(self) -> list[str]:
        return [file for change in self.changes for file in change.files]

    @property
    def modules(self) -> list[str]:
        """Our own files inside the package."""
        return [file for file in self.files if file.startswith("trl/")]

    def position(self, name: str) -> int:
        names = [change.name for change in self.changes]
        if name not in names:
            raise SeriesError(
                f"There is no change named {name!r}. Pass CHANGE= one of: {', '.join(names)}. "
                "Or start one with `make new CHANGE=<name>`."
            )
        return names.index(name)

    def one_or_all(self, name: str) -> list[Change]:
        return [self.changes[self.position(name)]] if name else self.changes

    def with_needs(self, change: Change) -> list[Change]:
        """`change`, after all that it needs directly or not, in the order of the series."""
        names = {change.name}
        for each in reversed(self.changes):
            if each.name in names:
                names.update(each.needs)
        return [each for each in self.changes if each.name in names]

    def append(self, name: str, author: str) -> Path:
        """Add an empty change at the end of the series, and return its patch file."""
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
            raise SeriesError(f"{name!r} cannot name a change. Pass lower-case words with hyphens: CHANGE=my-change.")
        patch = self.root / "patches" / f"{name}.patch"
        if patch.exists():
            raise SeriesError(f"patches/{patch.name} exists already. Choose another name.")
        fields = "".join(f"{field}: {PLACEHOLDER}\n" for field in HEADER_FIELDS)
        patch.write_bytes(f"From: {author}\nSubject: [PATCH] {PLACEHOLDER}\n\n{fields}---\n".encode())
        with (self.root / MANIFEST).open("a", encoding="utf-8") as manifest:
            manifest.write(f'\n[[change]]\nname = "{name}"\nneeds = []\nfiles = []\n')
        return patch
