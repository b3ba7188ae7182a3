"""Fits our pages into upstream's docs, which have a table of contents and only the pages of the exported changes."""

import json
import re
from collections.abc import Collection
from pathlib import PurePosixPath


CONTENTS = "docs/source/_toctree.yml"
# Upstream's wheel has no docs, so this line, which closes a section, is all that an entry can be placed by.
END_OF_GUIDES = "  title: How-to guides\n"

_LINK = re.compile(r"(!?)\[([^\]]*)\]\((?!\w+:|#)([^)#]+)[^)]*\)")


def without_dead_links(page: str, files: Collection[str]) -> str:
    """A link to what is not among `files` becomes its text, and such a picture goes."""

    def kept(link: re.Match[str]) -> str:
        is_picture, text, target = link.groups()
        return link[0] if f"docs/{target}" in files else "" if is_picture else text

    return _LINK.sub(kept, page)


def contents_patch(pages: dict[str, str]) -> str:
    """Adds an entry for each page, by file name, under its first heading."""
    lines = []
    for file, page in pages.items():
        title = json.dumps(page.partition("\n")[0].removeprefix("# ").replace("`", ""))
        lines += [f"+  - local: {PurePosixPath(file).stem}\n", f"+    title: {title}\n"]
    header = f"diff --git a/{CONTENTS} b/{CONTENTS}\n--- a/{CONTENTS}\n+++ b/{CONTENTS}\n"
    # git holds a hunk at line 1 to the top of the file, and searches for any other.
    return f"{header}@@ -2,1 +2,{len(lines) + 1} @@\n{''.join(lines)} {END_OF_GUIDES}" if lines else ""
