"""The leading figure: each of the study's claims, by model."""

from __future__ import annotations

import io
from collections.abc import Mapping
from itertools import chain, cycle
from pathlib import Path
from textwrap import fill

import matplotlib
from matplotlib.axes import Axes

from kvsplice.analysis.claims import CLAIMS, Claim, ClaimOutcome, outcome_of
from kvsplice.analysis.published import PUBLISHED, SOURCE
from kvsplice.analysis.results import BedResult
from kvsplice.render.formats import number
from kvsplice.render.report.style import GREY, SERIES, SETTINGS, Plot, panels, values_of
from kvsplice.stats.estimate import Estimate
from kvsplice.store.files import replace_file

Runs = Mapping[str, Mapping[str, BedResult]]

_COLUMNS = 4
_UNITS = {
    "probability": "change in probability",
    "rate": "change in share of items",
    "nats": "change in log-odds (nats)",
}
_CAPTION = (
    "The stale cache's effect on each report, with 95% intervals over items. A hollow mark is from the secondary "
    "readout, in words. The grey diamond is the study's published figure, and was not measured here."
)


def claims_plot(runs: Runs) -> Plot:
    rows = -(-len(CLAIMS) // _COLUMNS)
    height = 1.15 + 0.33 * (len(runs) + 1)
    figure, grid = panels("What a stale cache does to each report", rows, _COLUMNS, 2.9, height, sharey=True)
    for axes, claim in zip(chain(*grid), CLAIMS, strict=True):
        _draw_claim(axes, claim, [outcome_of(claim, results) for results in runs.values()])
        axes.set(yticks=range(len(runs) + 1), yticklabels=[*runs, SOURCE], ylim=(len(runs) + 0.5, -0.8))
    figure.supxlabel(_CAPTION, fontsize=8, color=GREY, wrap=True)
    return Plot("claims", "claims", "Each of the study's claims, by model.", figure)


def write_claims_plot(runs: Runs, path: Path) -> None:
    with matplotlib.rc_context(SETTINGS):  # type: ignore[arg-type]
        claims_plot(runs).figure.savefig(file := io.BytesIO(), format=path.suffix[1:].lower(), dpi=160)
    replace_file(path, file.getvalue())


def _draw_claim(axes: Axes, claim: Claim, outcomes: list[ClaimOutcome]) -> None:
    axes.set(title=fill(claim.sentence, 30), xlabel=_UNITS[claim.unit])
    axes.axvline(0, color=GREY, linewidth=0.7)
    across = axes.get_yaxis_transform()
    for row, (outcome, colour) in enumerate(zip(outcomes, cycle(SERIES), strict=False)):
        if outcome.result is None or outcome.effect is None or outcome.status == "could not be tested":
            axes.text(0.5, row, outcome.status, transform=across, ha="center", va="center", color=GREY, fontsize=8)
            continue
        if outcome.effect.unit != claim.unit:
            label = f"{outcome.status}: {number(outcome.effect.value)} of stated answers"
            axes.text(0.5, row, label, transform=across, ha="center", va="center", color=colour, fontsize=7.5)
            continue
        value, error = values_of([outcome.effect])
        face = "white" if outcome.secondary else colour
        axes.errorbar(value, [row], xerr=error, fmt="o", color=colour, markerfacecolor=face, capsize=2)
        result = outcome.result
        caveat = "unfinished" if result.n < result.items_asked else "exploratory"
        label = outcome.status + (f" ({caveat}, n = {result.n})" if result.exploratory else "")
        axes.text(0.5, row - 0.22, label, transform=across, ha="center", color=colour, fontsize=7.5)
    if published := PUBLISHED.get(claim.name):
        value, error = values_of([Estimate(published.n, *published.contrast)])
        axes.errorbar(value, [len(outcomes)], xerr=error, fmt="D", color=GREY, capsize=2)
    axes.set_xlim((-0.15, 1.08) if claim.unit != "nats" and axes.get_xlim()[0] > -0.15 else None)
    axes.margins(x=0.1)
