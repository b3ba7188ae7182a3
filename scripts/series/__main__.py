"""The commands behind `make dev`, `make new`, `make save`, `make diff`, `make discard` and `make check`."""

import argparse
import subprocess
import sys
from pathlib import Path

from . import SeriesError
from .checkout import Checkout


def git_author(root: Path) -> str:
    name, email = (
        subprocess.run(["git", "config", key], cwd=root, capture_output=True, text=True).stdout.strip()
        for key in ("user.name", "user.email")
    )
    return f"{name} <{email}>"


def run(command: str, change: str) -> None:
    checkout = Checkout(Path(__file__).resolve().parents[2])
    match command:
        case "lay-out":
            checkout.lay_out()
        case "new":
            patch = checkout.manifest.append(change, git_author(checkout.root))
            print(f"Added {change} to the series. Fill in the header of patches/{patch.name}.")
        case "save":
            files = checkout.save(change)
            print(
                f"Saved {', '.join(files)} into {change}. Commit patches/." if files else "There is no unsaved edit."
            )
        case "diff":
            sys.stdout.buffer.write(checkout.unsaved_diff())
        case "discard":
            backup = checkout.discard()
            print(
                f"Moved your edits to {backup.relative_to(checkout.root)}." if backup else "There is no unsaved edit."
            )
        case "check":
            checkout.check()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m scripts.series", description=__doc__)
    parser.add_argument("command", choices=["lay-out", "new", "save", "diff", "discard", "check"])
    parser.add_argument("change", nargs="?", default="", help="the change's name, for `new` and `save`")
    try:
        run(**vars(parser.parse_args()))
    except SeriesError as error:
        sys.exit(f"error: {error}")
