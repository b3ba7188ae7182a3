"""The series tool, through its commands."""

import shutil
import subprocess
import sys

import pytest

from .toy_fork import LINES, ToyFork


@pytest.fixture
def bare(tmp_path):
    return ToyFork(tmp_path)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    fork = ToyFork(tmp_path_factory.mktemp("template"))
    fork.run("lay-out")
    fork.add_change("first", "line_5 = 5", "line_5 = 'first'")
    fork.add_change("second", "line_25 = 25", "line_25 = 'second'")
    return fork


@pytest.fixture
def fork(bare, template):
    """Laid out, with two saved changes."""
    for folder in ("root", "index"):
        shutil.rmtree(vars(bare)[folder])
        shutil.copytree(vars(template)[folder], vars(bare)[folder])
    return bare


PATCHED = LINES.replace("line_5 = 5", "line_5 = 'first'").replace("line_25 = 25", "line_25 = 'second'")


def test_the_patches_alone_reproduce_saved_edits(fork):
    fork.forget_layout()
    fork.run("lay-out")
    assert (fork.read("trl/a.py"), fork.read("trl/data/b.txt")) == (PATCHED, "b\n")
    fork.run("check")


def test_an_edit_goes_into_the_named_change_and_later_changes_follow(fork):
    header = fork.read("patches/first.patch").partition("diff --git")[0]
    fork.edit("line_22 = 22\n", "line_22 = 22\nadded = True\n")  # inside the second change's context
    edited = fork.read("trl/a.py")
    fork.run("save", "first")
    assert fork.read("patches/first.patch").startswith(header)
    assert "\n+added = True\n" in fork.read("patches/first.patch")
    assert "\n added = True\n" in fork.read("patches/second.patch")
    fork.forget_layout()
    fork.run("lay-out")
    assert fork.read("trl/a.py") == edited


def test_saving_nothing_rewrites_nothing(fork):
    before = fork.contents()
    assert "no unsaved edit" in fork.run("save", "first")
    assert fork.contents() == before


def test_an_edit_to_a_later_change_is_not_saved_into_an_earlier_one(fork):
    fork.edit("'second'", "'again'")
    assert "instead: second" in fork.refused("save", "first")
    fork.run("save", "second")
    assert "+line_25 = 'again'" in fork.read("patches/second.patch")


def test_undoing_a_later_change_is_not_saved_into_an_earlier_one(fork):
    fork.edit("line_25 = 'second'", "line_25 = 25")
    assert "instead: second" in fork.refused("save", "first")


@pytest.mark.parametrize("name", ["", "frist"])
def test_saving_into_an_unknown_change_lists_the_known_ones(fork, name):
    fork.edit("line_15 = 15", "line_15 = 0")
    assert "first, second" in fork.refused("save", name)


@pytest.mark.parametrize("name", ["", "../escape", 'a"b', "first"])
def test_a_new_change_needs_a_plain_unused_name(fork, name):
    assert name in fork.refused("new", name)


def test_check_refuses_an_unsaved_edit_until_it_is_saved(fork):
    fork.edit("line_15 = 15", "line_15 = 0")
    assert "trl/a.py" in fork.refused("check")
    assert "+line_15 = 0" in fork.run("diff")
    fork.run("save", "second")
    fork.run("check")


def test_make_test_stops_at_an_unsaved_edit(fork):
    for file in ("requirements-dev.txt", "setup.py", "pyproject.toml", ".venv/installed"):
        fork.write(file, "")
    fork.write(".venv/bin/python", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (fork.root / ".venv/bin/python").chmod(0o755)
    fork.edit("line_15 = 15", "line_15 = 0")
    make = subprocess.run(["make", "test"], cwd=fork.root, capture_output=True, text=True)
    assert make.returncode != 0 and "No patch holds your edits to trl/a.py" in make.stderr
    assert "-m pytest" not in make.stdout


def test_check_refuses_a_module_that_no_change_lists(fork):
    fork.write("trl/ours.py", "")
    assert "trl/ours.py" in fork.refused("check")
    fork.edit('"first"\nneeds = []\nfiles = []', '"first"\nneeds = []\nfiles = ["trl/ours.py"]', "patches/series.toml")
    fork.run("check")


def test_check_refuses_a_header_that_is_not_filled_in(fork):
    fork.run("new", "third")
    assert "Subject, Why, Defaults, Upstream, Drop-when" in fork.refused("check")


def test_check_refuses_a_patch_that_is_not_in_the_series(fork):
    fork.write("patches/stray.patch", "")
    assert "stray.patch" in fork.refused("check")


def test_a_change_must_follow_what_it_needs(fork):
    fork.edit('"first"\nneeds = []', '"first"\nneeds = ["second"]', "patches/series.toml")
    assert "first needs second" in fork.refused("lay-out")


@pytest.mark.parametrize("record_lost", [False, True])
def test_laying_out_keeps_an_unsaved_edit(fork, record_lost):
    fork.edit("line_15 = 15", "line_15 = 0")
    if record_lost:
        shutil.rmtree(fork.root / ".series")
    fork.run("lay-out")
    assert fork.read("trl/a.py") == PATCHED.replace("line_15 = 15", "line_15 = 0")
    assert "trl/a.py" in fork.refused("check")


def test_pulled_patches_are_merged_under_an_unsaved_edit(fork):
    fork.edit("line_15 = 15", "line_15 = 0")
    fork.edit("'first'", "'pulled'", "patches/first.patch")
    fork.run("lay-out")
    assert fork.read("trl/a.py") == PATCHED.replace("line_15 = 15", "line_15 = 0").replace("'first'", "'pulled'")
    assert "\n+line_15 = 0" in fork.run("diff") and "pulled" not in fork.run("diff")


def test_saving_before_laying_out_keeps_pulled_patches(fork):
    fork.edit("line_15 = 15", "line_15 = 0")
    fork.edit("'first'", "'pulled'", "patches/first.patch")
    fork.run("save", "second")
    assert "'pulled'" in fork.read("trl/a.py") and "'first'" not in fork.read("patches/second.patch")


def test_a_pulled_patch_that_conflicts_overwrites_nothing_and_discard_keeps_a_copy(fork):
    fork.edit("'first'", "'mine'")
    fork.edit("'first'", "'pulled'", "patches/first.patch")
    assert "make discard" in fork.refused("lay-out")
    assert "make discard" in fork.refused("save", "first")
    backup = fork.run("discard").removeprefix("Moved your edits to ").removesuffix(".\n")
    assert "+line_5 = 'mine'" in fork.read(backup)
    assert fork.read("trl/a.py") == PATCHED.replace("'first'", "'pulled'")


def test_a_deleted_file_is_laid_out_again(fork):
    (fork.root / "trl/data/b.txt").unlink()
    assert "make dev" in fork.refused("check")
    fork.run("lay-out")
    assert fork.read("trl/data/b.txt") == "b\n"


def test_a_new_release_replaces_upstreams_files_but_not_ours(fork):
    fork.write("trl/c.py", "mine\n")
    fork.pin(fork.publish("2.0", {"trl/a.py": LINES, "trl/c.py": "theirs\n"}))
    assert "trl/c.py" in fork.refused("lay-out")
    (fork.root / "trl/c.py").unlink()
    fork.run("lay-out")
    assert fork.read("trl/c.py") == "theirs\n" and not (fork.root / "trl/data/b.txt").exists()


def test_git_sees_our_modules_and_not_upstreams(fork):
    fork.write("trl/ours.py", "")
    subprocess.run(["git", "init", "--quiet"], cwd=fork.root, check=True)
    untracked = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard", "trl"], cwd=fork.root)
    assert untracked == b"trl/ours.py\n"


def test_the_users_git_settings_do_not_reach_the_patches(fork, tmp_path):
    (tmp_path / ".gitconfig").write_text(
        "[core]\nautocrlf = true\n[diff]\nnoprefix = true\n[commit]\ngpgsign = true\n"
    )
    fork.environment |= {"HOME": str(tmp_path), "GIT_INDEX_FILE": str(tmp_path / "missing" / "index")}
    fork.run("discard")
    (fork.root / "trl/a.py").unlink()
    fork.run("lay-out")
    assert fork.read("trl/a.py") == PATCHED


def test_a_wrong_hash_leaves_no_tree(bare):
    bare.write("upstream.txt", f"trl===1.0 --hash=sha256:{'0' * 64}\n")
    assert "but upstream.txt pins 0000" in bare.refused("lay-out")
    assert not (bare.root / "trl").exists()


def test_an_unreachable_wheel_leaves_no_tree(bare):
    shutil.rmtree(bare.index)
    assert "Could not download TRL 1.0" in bare.refused("lay-out")
    assert not (bare.root / "trl").exists()


def test_a_damaged_download_is_fetched_again(fork):
    fork.write(".series/trl-1.0-py3-none-any.whl", "half a wheel")
    fork.run("check")


def test_a_patch_that_needs_fuzz_leaves_no_tree(fork):
    fork.forget_layout()
    fork.edit(" line_22 = 22", " line_22 = 'other'", "patches/second.patch")
    assert "patches/second.patch does not apply" in fork.refused("lay-out")
    assert not (fork.root / "trl").exists()
