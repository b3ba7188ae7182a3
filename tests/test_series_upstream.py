"""Checking, exporting and rebasing the series, through their commands."""

import re
import subprocess
import sys

import pytest
import yaml

from scripts.series.checkout import Checkout
from scripts.series.subsets import Subsets

from .toy_fork import LINES, ROOT, ToyFork


NOTICE = "# Upstream's notice\n"
RELEASE = {"trl/__init__.py": NOTICE, "trl/a.py": LINES}


def add_tested_change(fork, name, old, new, assertion, needs=()):
    fork.add_change(name, old, new)
    fork.write(f"tests/test_{name}.py", f"from trl import a\n\n\ndef test_it():\n    assert {assertion}\n")
    fork.write(f"docs/{name}.md", "A page.\n")
    entry = f'"{name}"\nneeds = {list(needs)}\nfiles = ["tests/test_{name}.py", "docs/{name}.md"]'
    fork.edit(f'"{name}"\nneeds = []\nfiles = []', entry, "patches/series.toml")


@pytest.fixture
def fork(tmp_path):
    """Two changes that need nothing, and insert at the same place."""
    fork = ToyFork(tmp_path, RELEASE)
    fork.run("lay-out")
    add_tested_change(fork, "first", "line_5 = 5\n", "line_5 = 5\nfirst = 1\n", "a.first == 1")
    add_tested_change(fork, "second", "first = 1\n", "first = 1\nsecond = 2\n", "a.second == 2")
    return fork


def report_of_failed_check(fork, name):
    result = fork.attempt("check-series", name)
    assert result.returncode == 1 and f"Not ready to go upstream: {name}" in result.stderr
    return result.stdout


def test_neighbouring_changes_stand_alone(fork):
    assert fork.run("check-series") == "first stands alone\nsecond stands alone\n"


def test_a_change_that_uses_another_must_declare_it(fork):
    add_tested_change(fork, "third", "line_20 = 20", "line_20 = first", "a.line_20 == 1")
    assert "does not pass its tests" in report_of_failed_check(fork, "third")
    fork.edit('"third"\nneeds = []', '"third"\nneeds = ["first"]', "patches/series.toml")
    assert fork.run("check-series", "third") == "third stands alone\n"


def test_a_change_that_edits_anothers_line_must_declare_it(fork):
    add_tested_change(fork, "third", "second = 2", "second = 3", "a.second == 3", needs=["first"])
    assert "third edits a line that second adds to trl/a.py: 'second = 2'" in fork.refused("check-series")


def test_tests_that_pass_without_the_change_and_new_ruff_findings_are_reported(fork):
    add_tested_change(fork, "third", "line_20 = 20", "print( 20)", "a.line_1 == 1")
    report = report_of_failed_check(fork, "third")
    assert "no test that runs and fails without its patch" in report
    assert "trl/a.py: `print` found" in report and "trl/a.py: File would be reformatted" in report


def test_a_change_of_tests_alone_must_catch_its_fault(fork):
    add_tested_change(fork, "third", "line_20 = 20", "line_20 = 20", "a.line_20 == 20")
    assert "patches/faults/third.patch must exist" in fork.refused("check-series", "third")
    fault = "--- a/trl/a.py\n+++ b/trl/a.py\n@@ -19,3 +19,3 @@\n"
    fault += " line_19 = 19\n-line_20 = 20\n+line_20 = {}\n line_21 = 21\n"
    fork.write("patches/faults/third.patch", fault.format("10 + 10"))
    assert "no test that runs and fails with the fault put back" in report_of_failed_check(fork, "third")
    fork.write("patches/faults/third.patch", fault.format("0"))
    fork.run("check-series", "third")


def test_git_am_takes_an_export_with_only_what_it_needs(fork, tmp_path):
    add_tested_change(fork, "third", "second = 2", "second = 3", "a.second == 3", needs=["second"])
    page = "# The `third`: a page\n\n[Here](third.md#top), [not\nsent](other.md#top), [out](https://a.example).![A](a.png)\n"
    fork.write("docs/third.md", page)
    fork.run("export")
    clone = tmp_path / "clone"
    (clone / "trl").mkdir(parents=True)
    for file, text in RELEASE.items():
        (clone / file).write_text(text)
    (clone / "docs/source").mkdir(parents=True)
    sections = [f"- sections:\n  - local: a\n    title: A\n  title: {name}\n" for name in ("B", "How-to guides", "C")]
    (clone / "docs/source/_toctree.yml").write_text("".join(sections))

    def git(*arguments):
        identity = ["-c", "user.name=Someone", "-c", "user.email=someone@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=clone, text=True)

    git("init")
    git("add", ".")
    git("commit", "--message", "release")
    git("am", *sorted((fork.root / "export/third").glob("*.patch")))
    assert git("log", "--format=%s").split() == ["written", "written", "release"]
    assert (clone / "trl/a.py").read_text() == LINES.replace("line_5 = 5\n", "line_5 = 5\nsecond = 3\n")
    assert git("show", "--format=", "--name-only").split() == [
        "docs/source/_toctree.yml",
        "docs/source/third.md",
        "tests/test_third.py",
        "trl/a.py",
    ]
    guides = yaml.safe_load((clone / "docs/source/_toctree.yml").read_text())[1]["sections"]
    assert guides[-1] == {"local": "third", "title": "The third: a page"}
    assert (
        (clone / "docs/source/third.md").read_text().endswith("(third.md#top), not\nsent, [out](https://a.example).\n")
    )
    assert (clone / "tests/test_third.py").read_text() == f"{NOTICE}\n{fork.read('tests/test_third.py')}"
    description = fork.read("export/third/PULL_REQUEST.md")
    assert "TRL 1.0, after `second`." in description and "A language model wrote" in description


def test_every_change_of_the_real_series_applies_alone_without_a_ruff_finding():
    subprocess.run([sys.executable, "-m", "scripts.series", "--skip-tests", "check-series"], cwd=ROOT, check=True)


OURS = LINES.replace("line_5 = 5\n", "line_5 = 5\nfirst = 1\nsecond = 2\n")
CONFLICTED = ".series/rebase/trl/a.py"


def release(fork, old, new):
    fork.publish("2.0", RELEASE | {"trl/a.py": LINES.replace(old, new)})


def assert_rebased(fork, expected):
    assert fork.read("trl/a.py") == expected and fork.read("upstream.txt").startswith("trl===2.0 ")
    fork.forget_layout()
    fork.run("lay-out")
    assert fork.read("trl/a.py") == expected


def test_a_rebase_without_conflicts_rewrites_the_pin_and_the_patches(fork):
    release(fork, "line_3 = 3", "line_3 = 'new'")  # in the patches' context
    assert "absorbed" not in fork.run("rebase", "2.0")
    assert_rebased(fork, OURS.replace("line_3 = 3", "line_3 = 'new'"))


def test_a_rebase_stops_at_a_conflict_and_continues(fork):
    release(fork, "line_5 = 5", "line_5 = 'new'")
    assert f"first conflicts with the new release in {CONFLICTED}" in fork.refused("rebase", "2.0")
    assert "\n<<<<<<< " in fork.read(CONFLICTED)
    assert "still conflict markers" in fork.refused("rebase-continue")
    subprocess.run(["git", "add", "--update"], cwd=fork.root / ".series/rebase", check=True)
    assert "still conflict markers" in fork.refused("rebase-continue")
    assert "under way" in fork.refused("rebase", "2.0")
    fork.write(CONFLICTED, LINES.replace("line_5 = 5\n", "line_5 = 'new'\nfirst = 1\n"))
    fork.run("rebase-continue")
    assert_rebased(fork, OURS.replace("line_5 = 5", "line_5 = 'new'"))


def test_an_aborted_rebase_loses_nothing(fork):
    release(fork, "line_5 = 5", "line_5 = 'new'")
    before = fork.contents()
    fork.refused("rebase", "2.0")
    fork.write(CONFLICTED, "half resolved")
    kept = fork.run("rebase-abort").split()[-1].removesuffix(".")
    assert fork.contents() == before and fork.read(f"{kept}/trl/a.py") == "half resolved"
    assert "No rebase is under way" in fork.refused("rebase-continue")


def test_a_rebase_overwrites_no_edit_made_meanwhile(fork):
    release(fork, "line_5 = 5", "line_5 = 'new'")
    fork.refused("rebase", "2.0")
    fork.write(CONFLICTED, LINES.replace("line_5 = 5\n", "line_5 = 'new'\nfirst = 1\n"))
    fork.edit("line_20 = 20", "line_20 = 0")
    assert "No patch holds your edits" in fork.refused("rebase-continue")
    fork.run("save", "second")
    assert "patches have changed" in fork.refused("rebase-continue")


@pytest.mark.parametrize("their_line", ["line_20 = 0", "line_20 = 1 - 1"], ids=["as it is", "in other words"])
def test_a_change_that_upstream_has_absorbed_is_reported(fork, their_line):
    fork.add_change("third", "line_20 = 20", "line_20 = 0")
    release(fork, "line_20 = 20", their_line)
    result, expected = fork.attempt("rebase", "2.0"), OURS.replace("line_20 = 20", their_line)
    if their_line != "line_20 = 0":
        fork.write(CONFLICTED, expected)
        result = fork.attempt("rebase-continue")
    assert result.stdout.count("absorbed") == result.stdout.count("absorbed third") == 1
    assert_rebased(fork, expected)


@pytest.mark.parametrize(("version", "message"), [("", "VERSION="), ("9.9", "Could not download TRL 9.9")])
def test_a_rebase_needs_a_release_that_exists(fork, version, message):
    assert message in fork.refused("rebase", version)


def test_the_list_of_changes_has_each_with_its_needs_and_size():
    checkout = Checkout(ROOT)
    page, subsets = (ROOT / "docs/changes.md").read_text(encoding="utf-8"), Subsets(checkout)
    listed = re.findall(r"(?m)^\| `([a-z-]+)` \|.*\|(.*)\| (\d+) \|$", page)
    assert [(name, re.findall(r"[a-z-]+", needs), int(size)) for name, needs, size in listed] == [
        (change.name, change.needs, subsets.added_lines(change.name)) for change in checkout.manifest.changes
    ]
    assert f"{sum(int(size) for *_, size in listed)} lines" in page
