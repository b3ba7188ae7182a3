"""The commands behind the Makefile's targets for the series. CONTRIBUTING.md describes them."""

import argparse
import subprocess
import sys
from pathlib import Path

from . import SeriesError
from .checkout import Checkout
from .export import PullRequests
from .proof import prove
from .rebase import Rebase


COMMANDS = ["lay-out", "new", "save", "diff", "discard", "check", "check-series", "export"]
COMMANDS += ["rebase", "rebase-continue", "rebase-abort"]


def git_author(root: Path) -> str:
    name, email = (
        subprocess.run(["git", "config", key], cwd=root, capture_output=True, text=True).stdout.strip()
        for key in ("user.name", "user.email")
    )
    return f"{name} <{email}>"


def run(command: str, name: str, skip_tests: bool) -> None:
    checkout = Checkout(Path(__file__).resolve().parents[2])
    match command:
        case "lay-out":
            checkout.lay_out()
        case "new":
            patch = checkout.manifest.append(name, git_author(checkout.root))
            print(f"Added {name} to the series. Fill in the header of patches/{patch.name}.")
        case "save":
            files = checkout.save(name)
            print(f"Saved {', '.join(files)} into {name}. Commit patches/." if files else "There is no unsaved edit.")
        case "diff":
            sys.stdout.buffer.write(checkout.unsaved_diff())
        case "discard":
            backup = checkout.discard()
            print(
                f"Moved your edits to {backup.relative_to(checkout.root)}." if backup else "There is no unsaved edit."
            )
        case "check":
            checkout.check()
        case "check-series":
            prove(PullRequests(checkout), checkout.manifest.one_or_all(name), run_tests=not skip_tests)
        case "export":
            PullRequests(checkout).write(checkout.manifest.one_or_all(name), checkout.root / "export")
            print("Wrote export/<change>/. In a clone of huggingface/trl, run `git am <that folder>/*.patch`.")
        case "rebase" | "rebase-continue":
            for change in Rebase(checkout).start(name) if command == "rebase" else Rebase(checkout).resume():
                print(f"Upstream has absorbed {change}, so its patch is now empty. Remove the change.")
            print(f"The series is on TRL {checkout.upstream.version}. Run `make test check-series`, and commit.")
        case "rebase-abort":
            kept = Rebase(checkout).abort().relative_to(checkout.root)
            print(f"The series is as it was. What you had resolved is in {kept}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m scripts.series", description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("name", nargs="?", default="", help="a change, or for `rebase` a release")
    parser.add_argument("--skip-tests", action="store_true", help="make `check-series` only apply and lint")
    try:
        run(**vars(parser.parse_args()))
    except SeriesError as error:
        sys.exit(f"error: {error}")
