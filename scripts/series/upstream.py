"""The pinned upstream wheel."""

import hashlib
import re
import subprocess
import sys
import tempfile
import zipfile
from email import message_from_string
from email.message import Message
from pathlib import Path

from . import SeriesError


class Upstream:
    """The wheel that `upstream.txt` names, downloaded into `cache` unless it is there already."""

    def __init__(self, pin_file: Path, cache: Path) -> None:
        pin = re.fullmatch(r"trl===(\S+) --hash=sha256:([0-9a-f]{64})", pin_file.read_text(encoding="utf-8").strip())
        if pin is None:
            raise SeriesError(f"{pin_file.name} must be the one line `trl===<version> --hash=sha256:<64 hex digits>`.")
        self.version, self.sha256 = pin.groups()
        self.wheel = cache / f"trl-{self.version}-py3-none-any.whl"
        if not self.wheel.exists() or _sha256(self.wheel.read_bytes()) != self.sha256:
            self._download()

    def _download(self) -> None:
        wheel = _fetch(self.version)
        if (found := _sha256(wheel)) != self.sha256:
            raise SeriesError(
                f"The downloaded TRL {self.version} wheel has the hash {found}, but upstream.txt pins "
                f"{self.sha256}. Correct the pin, or use a package index that serves the original wheel."
            )
        self.wheel.parent.mkdir(parents=True, exist_ok=True)
        self.wheel.write_bytes(wheel)

    @staticmethod
    def pin(version: str) -> str:
        """What `upstream.txt` holds for this release."""
        if not re.fullmatch(r"\d[\w.]*", version):
            raise SeriesError(f"{version!r} is not a release of TRL. Pass one as in VERSION=1.22.0.")
        return f"trl==={version} --hash=sha256:{_sha256(_fetch(version))}\n"

    def dist_info(self, name: str) -> str:
        with zipfile.ZipFile(self.wheel) as wheel:
            return wheel.read(f"trl-{self.version}.dist-info/{name}").decode()

    @property
    def metadata(self) -> Message:
        return message_from_string(self.dist_info("METADATA"))

    def extract(self, folder: Path) -> None:
        """Write the plain `trl` package into `folder`."""
        with zipfile.ZipFile(self.wheel) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith("trl/")])


def _fetch(version: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", folder]
        pip = subprocess.run([*command, f"trl==={version}"], capture_output=True, text=True)
        if pip.returncode != 0:
            cause = pip.stderr.strip().rpartition("\n")[2]
            raise SeriesError(
                f"Could not download TRL {version} (pip: {cause}). Check the network and pip's index settings, or "
                "set PIP_FIND_LINKS to a folder that holds the wheel."
            )
        (download,) = Path(folder).iterdir()
        return download.read_bytes()


def _sha256(wheel: bytes) -> str:
    return hashlib.sha256(wheel).hexdigest()
