"""Draws docs/performance.png from the tables in docs/performance.md."""

import re
from typing import Any

from matplotlib.figure import Figure

from . import ROOT
from .cases import MAIN_CASES
from .table import COLUMNS


PAGE = ROOT / "docs" / "performance.md"


def _table(section: str) -> dict[str, list[float]]:
    """By case: the speed-up, and the ends of its range."""
    lines = (line.strip("| ").split(" | ") for line in section.splitlines())
    rows = (dict(zip(COLUMNS, cells, strict=False)) for cells in lines if cells[0] in MAIN_CASES)
    return {row["case"]: [float(number) for number in re.findall(r"[\d.]+", row["speed-up"])] for row in rows}


def _draw(panel: Any, ratios: dict[str, list[float]]) -> None:
    for place, (overall, *extremes) in enumerate(ratios.values()):
        lowest, highest = extremes or (overall, overall)
        panel.barh(place, overall, color="C0")
        panel.plot([lowest, highest], [place, place], color="black", linewidth=1)
        panel.annotate(f" {overall:.1f}x", (highest, place), va="center", fontsize=8)
    panel.axvline(1, color="grey", linestyle=":")
    panel.set_yticks(range(len(ratios)), list(ratios), fontsize=8)
    panel.set_ylim(len(ratios) - 0.3, -0.7)
    panel.margins(x=0.1)
    panel.spines[["top", "right"]].set_visible(False)


def main() -> None:
    sections = re.findall(r"^## (On .+)\n((?:(?!## ).*\n)+)", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    figure = Figure(figsize=(9, 4), layout="constrained")
    for panel, (title, section) in zip(figure.subplots(1, len(sections), squeeze=False)[0], sections, strict=True):
        _draw(panel, _table(section))
        panel.set_title(title, fontsize=10)
    figure.supxlabel("speed-up over TRL, with its range over single steps", fontsize=10)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
