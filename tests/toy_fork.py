"""A checkout with the real tooling around a toy upstream wheel, which a local folder serves."""

import hashlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path


ROOT = Path(__file__).parents[1]
LINES = "".join(f"line_{number} = {number}\n" for number in range(1, 31))


class ToyFork:
    def __init__(self, folder, files=None):
        self.root, self.index = folder / "a checkout", folder / "index"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        shutil.copy(ROOT / "Makefile", self.root)
        self.write("patches/series.toml", "fork = 1\n")
        self.pin(self.publish("1.0", files or {"trl/a.py": LINES, "trl/data/b.txt": "b\n"}))
        self.environment = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.index.as_uri()}

    def publish(self, version, files):
        self.index.mkdir(exist_ok=True)
        wheel = self.index / f"trl-{version}-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
            info = f"trl-{version}.dist-info"
            archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: trl\nVersion: {version}\n")
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        return f"trl==={version} --hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}\n"

    def pin(self, requirement):
        self.write("upstream.txt", requirement)

    def read(self, file):
        return (self.root / file).read_bytes().decode()

    def write(self, file, text):
        (self.root / file).parent.mkdir(parents=True, exist_ok=True)
        (self.root / file).write_bytes(text.encode())

    def edit(self, old, new, file="trl/a.py"):
        assert old in self.read(file)
        self.write(file, self.read(file).replace(old, new))

    def contents(self):
        files = [path for folder in ("trl", "patches") for path in (self.root / folder).rglob("*") if path.is_file()]
        return {path: path.read_bytes() for path in [*files, self.root / "upstream.txt"]}

    def attempt(self, *arguments):
        command = [sys.executable, "-m", "scripts.series", *arguments]
        environment = os.environ | self.environment
        return subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True)

    def run(self, *arguments):
        result = self.attempt(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def refused(self, *arguments):
        """The message of a command that must fail and change nothing."""
        before = self.contents()
        result = self.attempt(*arguments)
        assert result.returncode == 1 and result.stderr.startswith("error: ") and "Traceback" not in result.stderr
        assert self.contents() == before
        return result.stderr

    def add_change(self, name, old, new):
        self.run("new", name)
        self.edit("TODO", "written", f"patches/{name}.patch")
        self.edit(old, new)
        self.run("save", name)

    def forget_layout(self):
        """Leave only what a fresh clone has."""
        shutil.rmtree(self.root / "trl")
        shutil.rmtree(self.root / ".series")
