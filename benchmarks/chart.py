"""Draws docs/performance.png from the table in docs/performance.md."""

import re

from matplotlib.figure import Figure

from . import ROOT
from .table import COLUMNS


PAGE = ROOT / "docs" / "performance.md"


def main() -> None:
    lines = (line.strip("| ").split(" | ") for line in PAGE.read_text(encoding="utf-8").splitlines())
    rows = [dict(zip(COLUMNS, cells, strict=False)) for cells in lines if len(cells) > COLUMNS.index("memory")]
    # Of a case's rows, the last has the fork's best settings.
    ratios = {
        row["case"]: [float(number) for number in re.findall(r"[\d.]+", row["speed-up"])]
        for row in rows
        if row["baseline"].startswith("upstream") and row["against"].startswith("fork")
    }
    figure = Figure(figsize=(8, 0.9 + 0.22 * len(ratios)), layout="constrained")
    panel = figure.subplots()
    for place, (overall, *extremes) in enumerate(ratios.values()):
        lowest, highest = extremes or (overall, overall)
        panel.barh(place, overall, color="C0")
        panel.plot([lowest, highest], [place, place], color="black", linewidth=1)
        panel.annotate(f" {overall:.1f}x", (highest, place), va="center", fontsize=8)
    panel.axvline(1, color="grey", linestyle=":")
    panel.set_yticks(range(len(ratios)), list(ratios), fontsize=8)
    panel.set_ylim(len(ratios) - 0.3, -0.7)
    panel.set_xlabel("speed-up over TRL on two CPU cores, with its range over single steps")
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
