"""The figures that sum up a whole run: each of the study's claims by model, and an audit by policy."""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from itertools import chain, cycle
from pathlib import Path
from textwrap import fill

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from kvsplice.analysis.results import BedResult
from kvsplice.analysis.study import CLAIMS, PUBLISHED, SOURCE, Claim, ClaimOutcome, has_claims, outcome_of
from kvsplice.audit.summary import AuditSummary
from kvsplice.stats.estimate import Estimate
from kvsplice.store.files import replace_file
from kvsplice.views.formats import number
from kvsplice.views.report.bed_plots import contrasts_plot
from kvsplice.views.report.contents import Contents
from kvsplice.views.report.style import BLUE, GREY, ORANGE, RED, SERIES, SETTINGS, YELLOW, Plot, panels, values_of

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

_AUDIT_CAPTION = (
    "Each policy on the cases in which it kept a stale token, whose number stands beside its name. "
    "Intervals are exact 95% ones for the risk, which is all but the harmless flips, and bootstrap ones for KL."
)
_OUTCOME_COLOURS = {"harmful": RED, "unknown": ORANGE, "undecided": YELLOW, "harmless": GREY}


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
    """Where the runs hold only custom beds, it is their own contrasts that are drawn."""
    own = {f"{bed.name} on {label}": bed for label, results in runs.items() for bed in results.values() if bed.custom}
    with matplotlib.rc_context(SETTINGS):  # type: ignore[arg-type]
        plot = contrasts_plot(own) if own and not has_claims(runs) else claims_plot(runs)
        plot.figure.savefig(file := io.BytesIO(), format=path.suffix[1:].lower(), dpi=160)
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


def audit_plots(contents: Contents) -> Iterator[Plot]:
    summary = contents.audit
    if summary and summary.tested:
        yield _harm_and_saving(summary, contents.label)


def _harm_and_saving(summary: AuditSummary, model: str) -> Plot:
    tested = {policy: result for policy, result in summary.policies.items() if result.tested}
    labels, results = [f"{policy} ({result.tested})" for policy, result in tested.items()], list(tested.values())
    title = f"Audit on {model}: {summary.tested} of {summary.n} cases tested"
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
