"""The figures that sum up a whole run: each of the study's claims by model, and an audit by policy."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from textwrap import fill

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from kvsplice.audit.summary import AuditSummary
from kvsplice.report.bed_plots import contrasts_plot
from kvsplice.report.comparison_plot import comparison_plot
from kvsplice.report.contents import Contents
from kvsplice.report.style import BLUE, GREY, ORANGE, PALE, RED, SERIES, SETTINGS, YELLOW, Plot, panels, values_of
from kvsplice.store.files import replace_file
from kvsplice.study.claims import (
    CLAIMS,
    SOURCE,
    Bearing,
    Claim,
    ClaimOutcome,
    has_claims,
    outcome_of,
    own_beds,
    published_bearing,
)
from kvsplice.study.documents.plain import bearing_words
from kvsplice.study.documents.verdicts import marks_against
from kvsplice.study.results import BedResult

Runs = Mapping[str, Mapping[str, BedResult]]

_COLUMNS = 4
_AXES = {"probability": "probability", "rate": "share of items", "nats": "the stale cache's effect (nats)"}
_CAPTION = (
    "A band leads to the mark from the control's figure, or from the whole effect. Bars are 95% intervals over items. "
    "A hollow mark is from the secondary readout, in words.\nThe grey diamonds are the study's published figures, "
    "and were not measured here."
)

_AUDIT_CAPTION = (
    "Each policy on the cases in which it kept a stale token, whose number stands beside its name. "
    "Intervals are exact 95% ones for the risk, which is all but the harmless flips, and bootstrap ones for KL."
)
_OUTCOME_COLOURS = {"harmful": RED, "unknown": ORANGE, "undecided": YELLOW, "harmless": GREY}


def claims_plot(runs: Runs) -> Plot:
    rows = -(-len(CLAIMS) // _COLUMNS)
    height = 1.15 + 0.44 * (len(runs) + 1)
    figure, grid = panels("The study's claims, by model", rows, _COLUMNS, 2.9, height, sharey=True)
    for axes, claim in zip(chain(*grid), CLAIMS, strict=True):
        _draw_claim(axes, claim, [outcome_of(claim, results) for results in runs.values()])
        axes.set(yticks=range(len(runs) + 1), yticklabels=[*runs, SOURCE], ylim=(len(runs) + 0.5, -0.8))
    figure.supxlabel(_CAPTION, fontsize=8, color=GREY, wrap=True)
    return Plot("claims", "claims", "Each of the study's claims, by model.", figure)


def write_claims_plot(runs: Runs, path: Path) -> None:
    """Where the runs hold none of the study's beds, it is their own contrasts that are drawn."""
    own = {f"{bed.name} on {label}": bed for label, bed in own_beds(runs)}
    with matplotlib.rc_context(SETTINGS):  # type: ignore[arg-type]
        plot = contrasts_plot(own) if own and not has_claims(runs) else claims_plot(runs)
        plot.figure.savefig(file := io.BytesIO(), format=path.suffix[1:].lower())
    replace_file(path, file.getvalue())


def _draw_claim(axes: Axes, claim: Claim, outcomes: list[ClaimOutcome]) -> None:
    axes.set(title=fill(claim.sentence, 32), xlabel=_AXES[claim.unit])
    axes.axvline(0, color=PALE, linewidth=0.7, zorder=0)
    write = partial(axes.text, 0.5, transform=axes.get_yaxis_transform(), ha="center", fontsize=7.5)
    for row, (outcome, colour) in enumerate(zip(outcomes, cycle(SERIES), strict=False)):
        bearing, result = outcome.bearing, outcome.result
        if bearing is None or result is None:
            write(row, outcome.status, va="center", color=GREY)
            continue
        caveat = "only a part" if result.part else "exploratory"
        label = f"{outcome.status}: {bearing_words(bearing)}" + (
            f" ({caveat}, n = {result.n})" if result.exploratory else ""
        )
        if against := marks_against(outcome):
            write(row + 0.18, ", ".join(against), va="top", color=GREY, fontsize=6.5)
        # Stated answers are not on the scale of this axis.
        if bearing.unit == claim.unit:
            write(row - 0.25, label, color=colour)
            _draw_bearing(axes, row, bearing, colour, "o", "white" if outcome.secondary else colour)
        else:
            write(row, label, va="center", color=colour)
    write(len(outcomes) - 0.25, bearing_words(published_bearing(claim)), color=GREY)
    _draw_bearing(axes, len(outcomes), published_bearing(claim), GREY, "D", GREY)
    axes.margins(x=0.1)
    if claim.unit != "nats":
        axes.set_xlim(-0.08, 1.08)


def _draw_bearing(axes: Axes, row: int, bearing: Bearing, colour: str, marker: str, face: str) -> None:
    value, error = values_of([bearing.end], "" if bearing.end.count is None else "exact_")
    if bearing.start:
        (start,), (end,) = values_of([bearing.start])[0], value
        axes.plot([start, end], [row, row], color=colour, linewidth=3, alpha=0.25, solid_capstyle="butt")
    axes.errorbar(value, [row], xerr=error, fmt=marker, color=colour, markerfacecolor=face, capsize=2)


def audit_plots(contents: Contents) -> Iterator[Plot]:
    summary = contents.audit
    if not summary:
        return
    comparison = summary.comparison
    if comparison and comparison.overall.counted:
        caveat = " (only a part)" if summary.part else " (exploratory)" if comparison.departures else ""
        yield comparison_plot(comparison, f"Repairs on {contents.label}{caveat}")
    if summary.tested and not (comparison and comparison.overall.cases == summary.n):
        yield _harm_and_saving(summary, contents.label)


def _harm_and_saving(summary: AuditSummary, model: str) -> Plot:
    tested = {policy: result for policy, result in summary.policies.items() if result.tested}
    labels, results = [f"{policy} ({result.tested})" for policy, result in tested.items()], list(tested.values())
    title = f"Audit on {model}: {summary.tested} of {summary.n} cases tested{' (only a part)' if summary.part else ''}"
    figure, ((flips, saving, divergence),) = panels(title, 1, 3, 3.1, 0.28 * len(tested) + 1.0, sharey=True)

    shares = np.array([[getattr(result, kind) / result.tested for kind in _OUTCOME_COLOURS] for result in results])
    for column, (kind, colour) in enumerate(_OUTCOME_COLOURS.items()):
        flips.barh(labels, shares[:, column], left=shares[:, :column].sum(axis=1), color=colour, label=kind)
    value, error = values_of([result.risk for result in results], "exact_")
    flips.errorbar(value, labels, xerr=error, fmt="none", ecolor="black", capsize=2)
    flips.set_xlabel("share of tested cases")
    flips.invert_yaxis()
    figure.legend(loc="outside lower left", ncols=len(_OUTCOME_COLOURS))

    saving.barh(labels, [result.saved_tokens for result in results], color=BLUE)
    saving.set_xlabel("tokens saved beyond the common prefix")

    value, error = values_of([result.kl for result in results])
    divergence.barh(labels, value, xerr=error, color=BLUE, capsize=2)
    divergence.set_xlabel("mean next-token KL (nats)")
    return Plot("audit", "audit", _AUDIT_CAPTION, figure)
