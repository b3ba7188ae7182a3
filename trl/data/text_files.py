"""Opens text files, compressed or not, and says where one is at fault."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

import fsspec


# In characters: about four million tokens. Tokenizing takes some 100 times a text's size in memory.
ROW_LIMIT = 16_000_000
TOO_LONG = f"the row is over the limit of {ROW_LIMIT:,} characters. Shorten or remove it"
# In characters. Readers hand on their rows in batches of about this size.
BATCH_SIZE = 1_000_000

Rows = list[dict[str, Any]]


class BadLine(ValueError):
    def __str__(self) -> str:
        file, line, fault = self.args
        return f"Cannot read line {line} of {file}: {fault}."


def unpacked(path: str) -> list[str]:
    """The file itself, or the members of a ZIP archive as `zip://member::path`."""
    if not path.lower().endswith(".zip"):
        return [path]
    with _naming_the_file(path), zipfile.ZipFile(path) as archive:
        names = sorted(member.filename for member in archive.infolist() if not member.is_dir())
    # Like `datasets`, pass over what an archiver adds, such as __MACOSX.
    visible = [name for name in names if not any(part.startswith((".", "__")) for part in name.split("/"))]
    return [f"zip://{name}::{path}" for name in visible]


@contextmanager
def open_text(file: str) -> Iterator[TextIO]:
    """Open one of the files that `unpacked` lists."""
    with _naming_the_file(file):
        if file.startswith("zip://"):
            name, archive = file.removeprefix("zip://").split("::", 1)
            files = fsspec.filesystem("zip", fo=fsspec.filesystem("file").open(archive))
        else:
            name, files = file, fsspec.filesystem("file")
        with files.open(name, "rt", compression="infer", encoding="utf-8-sig", newline="") as text:
            yield text


@contextmanager
def _naming_the_file(file: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        found = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ValueError(f"Cannot read {file}: it must be UTF-8, and {found!r} is not. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot read {file}: {error}. Check that it is whole, and what its name says.") from error
