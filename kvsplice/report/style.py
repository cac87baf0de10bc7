"""What the report's figures have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsplice.documents.formats import IntervalKind, bounds
from kvsplice.report.standing import Standing
from kvsplice.stats.bootstrap import Values
from kvsplice.stats.estimate import Estimate
from kvsplice.study.documents.verdicts import standing_mark
from kvsplice.study.results import ReadoutResult

# Okabe and Ito's palette, which stays distinct under colour blindness.
BLUE, ORANGE, GREEN, RED, SKY, PURPLE, YELLOW = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#56B4E9",
    "#CC79A7",
    "#F0E442",
)
GREY, PALE = "#777777", "#DDDDDD"
SERIES = (BLUE, ORANGE, GREEN, PURPLE, RED, SKY)
SETTINGS = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}


class Plot(NamedTuple):
    """A figure, with its place and caption. `section` is where the page shows it, and `name` is its file's."""

    section: str
    name: str
    caption: str
    figure: Figure


def panels(
    title: str, rows: int, columns: int, width: float, height: float, *, sharex: bool = False, sharey: bool = False
) -> tuple[Figure, list[list[Axes]]]:
    """A figure and its axes, as [rows, columns]. Sizes are of one panel, in inches."""
    figure = Figure(figsize=(max(6.5, width * columns), height * rows + 0.7), dpi=160, layout="constrained")
    figure.suptitle(title, fontweight="bold", fontsize=10)
    return figure, figure.subplots(rows, columns, squeeze=False, sharex=sharex, sharey=sharey).tolist()


def title_with_verdict(axes: Axes, title: str, figures: ReadoutResult, standing: Standing | None = None) -> bool:
    """Says whether the panel is evidence. One that is not is hatched over, in a paper too.

    `standing` is that of the panel's own figures, where it may differ from the verdict's.
    """
    finding = standing.tone != "no-finding" if standing else figures.is_finding
    ruling = (standing.ruling if standing else figures.verdict) + standing_mark(
        figures.exploratory, is_part=bool(figures.part)
    )
    axes.set_title(f"{title}, n = {figures.n}\n{ruling}", color="black" if finding else RED)
    if not finding:
        axes.patch.set(hatch="//", edgecolor=PALE)
    return finding


def values_of(estimates: Sequence[Estimate], kind: IntervalKind = "") -> tuple[Values, Values]:
    """Values [n] and their error bars [2, n], with NaN where undefined."""
    value, lo, hi = np.array([(e.value, *bounds(e, kind)) for e in estimates], dtype=float).reshape(-1, 3).T
    return value, np.clip([value - lo, hi - value], 0, None)
