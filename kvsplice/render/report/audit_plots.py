"""The figure of an audit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kvsplice.audit.results import AuditSummary
from kvsplice.render.report.contents import Contents
from kvsplice.render.report.style import BLUE, GREY, ORANGE, RED, YELLOW, Plot, panels, values_of

_CAPTION = (
    "Each policy on the cases in which it kept a stale token, whose number stands beside its name. "
    "Intervals are exact 95% ones for the risk, which is all but the harmless flips, and bootstrap ones for KL."
)
_COLOURS = {"harmful": RED, "unknown": ORANGE, "undecided": YELLOW, "harmless": GREY}


def audit_plots(contents: Contents) -> Iterator[Plot]:
    summary = contents.audit
    if summary and summary.tested:
        yield _harm_and_saving(summary, contents.label)


def _harm_and_saving(summary: AuditSummary, model: str) -> Plot:
    tested = {policy: result for policy, result in summary.policies.items() if result.tested}
    labels, results = [f"{policy} ({result.tested})" for policy, result in tested.items()], list(tested.values())
    title = f"Audit on {model}: {summary.tested} of {summary.n} cases tested"
    figure, ((flips, saving, divergence),) = panels(title, 1, 3, 3.1, 0.28 * len(tested) + 1.0, sharey=True)

    shares = np.array([[getattr(result, kind) / result.tested for kind in _COLOURS] for result in results])
    for column, (kind, colour) in enumerate(_COLOURS.items()):
        flips.barh(labels, shares[:, column], left=shares[:, :column].sum(axis=1), color=colour, label=kind)
    value, error = values_of([result.risk for result in results], "exact_")
    flips.errorbar(value, labels, xerr=error, fmt="none", ecolor="black", capsize=2)
    flips.set_xlabel("share of tested cases")
    flips.invert_yaxis()
    figure.legend(loc="outside lower left", ncols=len(_COLOURS))

    saving.barh(labels, [result.saved_tokens for result in results], color=BLUE)
    saving.set_xlabel("tokens saved beyond the common prefix")

    value, error = values_of([result.kl for result in results])
    divergence.barh(labels, value, xerr=error, color=BLUE, capsize=2)
    divergence.set_xlabel("mean next-token KL (nats)")
    return Plot("audit", "audit", _CAPTION, figure)
