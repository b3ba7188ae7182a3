"""Each way of installing gives upstream's distribution with the series applied. Needs a package index."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from scripts.series.checkout import Checkout


ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "install"]
UV = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]


def run(*command, cwd, **environment):
    result = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def package_files(folder):
    files = [path for path in (folder / "trl").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files if path.name != ".gitignore"}


@pytest.fixture(scope="module")
def checkout():
    return Checkout(ROOT)


@pytest.fixture
def clone(tmp_path):
    """A repository with this checkout's own files, committed or not."""
    folder = tmp_path / "clone"
    for file in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / file).exists():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, folder / file)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    run("git", *settings, "commit", "--message=test", cwd=folder)
    return folder


def install(installer, source, target):
    run(*installer, "--no-deps", "--target", target, source, cwd=target.parent)


def assert_is_the_fork(site, checkout):
    assert package_files(site) == package_files(ROOT)
    (installed,) = Distribution.discover(name="trl", path=[str(site)])
    upstream = checkout.upstream.metadata
    version = f"{upstream['Version']}+fork.{checkout.manifest.fork}"
    assert installed.version == version
    assert set(map(Requirement, installed.requires)) == set(map(Requirement, upstream.get_all("Requires-Dist")))
    assert {"peft", "vllm", "deepspeed"} < set(installed.metadata.get_all("Provides-Extra"))
    for field in ("Requires-Python", "License-Expression"):
        assert installed.metadata[field] == upstream[field]
    licences = [file.read_text() for file in installed.files if "licenses" in file.parts]
    assert checkout.upstream.dist_info("licenses/LICENSE") in licences
    assert f"TRL version: {version}\n" in run(site / "bin/trl", "env", cwd=site.parent, PYTHONPATH=str(site))


@pytest.mark.parametrize("installer", [PIP, UV], ids=["pip", "uv"])
def test_installs_from_git(installer, clone, checkout, tmp_path):
    install(installer, f"git+{clone.as_uri()}", tmp_path / "site")
    assert_is_the_fork(tmp_path / "site", checkout)


def test_the_sdist_holds_none_of_upstream_and_its_wheel_installs(clone, checkout, tmp_path):
    run(sys.executable, "-m", "scripts.series", "lay-out", cwd=clone)
    run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=clone)  # the sdist, and then a wheel from it
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        names = [member.name.partition("/")[2] for member in sdist if member.isfile()]
    assert {name for name in names if name.startswith("trl/")} == set(checkout.manifest.modules)
    install(PIP, *tmp_path.glob("*.whl"), tmp_path / "site")
    assert_is_the_fork(tmp_path / "site", checkout)


def test_a_build_refuses_to_leave_out_an_unsaved_edit(clone):
    run(sys.executable, "-m", "scripts.series", "lay-out", cwd=clone)
    (clone / "trl/data_utils.py").write_text("edited = True\n")
    build = subprocess.run([sys.executable, "-m", "build"], cwd=clone, capture_output=True, text=True)
    assert build.returncode != 0 and "No patch holds your edits to trl/data_utils.py" in build.stdout + build.stderr


def test_only_the_files_that_patches_name_differ_from_upstream(checkout):
    patches = b"".join(change.patch.read_bytes() for change in checkout.manifest.changes).decode()
    with zipfile.ZipFile(checkout.upstream.wheel) as wheel:
        names = [name for name in wheel.namelist() if name.startswith("trl/")]
        differing = {name for name in names if wheel.read(name) != (ROOT / name).read_bytes()}
    assert differing == set(re.findall(r"(?m)^\+\+\+ b/(.*)$", patches))
