"""Describes the fork to setuptools, with upstream's metadata."""

import re
from configparser import ConfigParser
from pathlib import Path
from typing import Any

from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

from .checkout import Checkout
from .manifest import MANIFEST


def setup_arguments(checkout: Checkout) -> dict[str, Any]:
    upstream, manifest = checkout.upstream, checkout.manifest
    metadata = upstream.metadata

    requirements: dict[str | None, list[str]] = {
        extra: [] for extra in [None, *metadata.get_all("Provides-Extra", [])]
    }
    for line in metadata.get_all("Requires-Dist", []):
        optional = re.fullmatch(r'(.*?)(?:;| and) extra == "(.*)"', line)
        requirement, extra = optional.groups() if optional else (line, None)
        requirements[extra].append(requirement)

    entry_points = ConfigParser()
    entry_points.read_string(upstream.dist_info("entry_points.txt"))

    upstream_licence = checkout.state / "LICENSE.upstream"
    upstream_licence.write_text(upstream.dist_info("licenses/LICENSE"), encoding="utf-8")

    class BuildSeries(build_py):
        def run(self) -> None:
            if self.editable_mode:
                checkout.lay_out()
            else:
                checkout.build(Path(self.build_lib).resolve())

        def get_source_files(self) -> list[str]:
            """What an sdist holds: our own files, and none of upstream's even if they are laid out."""
            tool = [f"scripts/series/{module.name}" for module in Path(__file__).parent.glob("*.py")]
            patches = [f"patches/{change.patch.name}" for change in manifest.changes]
            return ["upstream.txt", MANIFEST, *patches, *manifest.files, *tool]

    class SourceOfSeries(sdist):
        def run(self) -> None:
            checkout.require_saved()
            super().run()

    return {
        "name": metadata["Name"],
        "version": f"{upstream.version}+fork.{manifest.fork}",
        "description": metadata["Summary"],
        "long_description": (checkout.root / "README.md").read_text(encoding="utf-8"),
        "long_description_content_type": "text/markdown",
        "classifiers": metadata.get_all("Classifier", []),
        "project_urls": {"Upstream": metadata["Project-URL"].partition(", ")[2]},
        "license_expression": metadata["License-Expression"],
        "license_files": ["LICENSE", upstream_licence.relative_to(checkout.root).as_posix()],
        "python_requires": metadata["Requires-Python"],
        "install_requires": requirements.pop(None),
        "extras_require": requirements,
        "entry_points": {
            group: [f"{name} = {target}" for name, target in entry_points.items(group)]
            for group in entry_points.sections()
        },
        "packages": ["trl"],
        "exclude_package_data": {"trl": ["*"]},  # or an sdist would pick up upstream's py.typed
        "cmdclass": {"build_py": BuildSeries, "sdist": SourceOfSeries},
    }
