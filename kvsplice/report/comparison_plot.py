"""The figure of the suite: each policy's right answers against its share of the computation."""

from __future__ import annotations

import math
from itertools import cycle
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from kvsplice.audit.suite.comparison import Comparison, Ranking
from kvsplice.audit.suite.document import KIND_WORDS
from kvsplice.policies.names import PREFIX, RECOMPUTE, policy_order
from kvsplice.report.style import GREY, SERIES, Plot, panels, values_of

_CAPTION = (
    "Right answers where the edit changes the answer, against the share of a full recomputation. Better is up and to "
    "the left. Bars are 95% intervals in which one scenario's cases count as one. prefix is right by construction."
)
_MARKERS = "os^Dv<>"


class Style(NamedTuple):
    """Policies of one name differ only in `size`. Marks are hollow, since they often coincide."""

    colour: str
    marker: str
    size: float


def comparison_plot(comparison: Comparison, title: str) -> Plot:
    rankings = {"All edits": comparison.overall} | {
        KIND_WORDS[kind].capitalize(): ranking for kind, ranking in comparison.kinds.items()
    }
    figure, grid = panels(title, 2, 3, 3.1, 2.7, sharey=True)
    *drawn, key = (axes for row in grid for axes in row)
    styles = _styles([label for label in comparison.overall.policies if label != RECOMPUTE])
    for axes, (heading, ranking) in zip(drawn, rankings.items(), strict=True):
        _draw(axes, heading, ranking, styles)
    for first, *_ in grid:
        first.set_ylabel("follows the edit")
    key.set_axis_off()
    key.legend(*drawn[0].get_legend_handles_labels(), loc="center", ncols=1 + len(styles) // 13)
    return Plot("audit", "comparison", _CAPTION, figure)


def _styles(labels: list[str]) -> dict[str, Style]:
    by_name: dict[str, list[str]] = {}
    for label in sorted(labels, key=policy_order):
        by_name.setdefault(label.partition(":")[0], []).append(label)
    styles = {PREFIX: Style(GREY, "*", 9)}
    repairs = (own for name, own in by_name.items() if name != PREFIX)
    for own, colour, marker in zip(repairs, cycle(SERIES), cycle(_MARKERS), strict=False):
        styles |= {label: Style(colour, marker, 6 + 4 * math.sqrt(rank)) for rank, label in enumerate(own)}
    return styles


def _draw(axes: Axes, heading: str, ranking: Ranking, styles: dict[str, Style]) -> None:
    for label, (colour, marker, size) in styles.items():
        if standing := ranking.policies.get(label):
            x, x_error = values_of([standing.computation])
            y, y_error = values_of([standing.follows_edit], "exact_")
            axes.errorbar(x, y, y_error, x_error, fmt="none", ecolor=colour, elinewidth=0.8, alpha=0.45)
            axes.plot(x, y, marker, color=colour, markersize=size, fillstyle="none", markeredgewidth=1.4, label=label)
    edits = ranking.policies[RECOMPUTE].follows_edit.n if ranking.policies else 0
    axes.set(title=f"{heading} (n = {edits})", xlabel="share of the computation", ylim=(-0.06, 1.06))
    axes.set_xlim(0, max(0.8, axes.get_xlim()[1]) if ranking.policies else 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
