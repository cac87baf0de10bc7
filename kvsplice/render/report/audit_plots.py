"""The figure of an audit."""

from __future__ import annotations

from collections.abc import Iterator

from kvsplice.render.report.contents import Contents
from kvsplice.render.report.style import BLUE, Plot, panels, values_of


def audit_plots(contents: Contents) -> Iterator[Plot]:
    if not contents.audit or not (policies := contents.audit["policies"]):
        return
    title = f"Audit on {contents.label}, {contents.audit['n']} cases"
    figure, ((flips, divergence),) = panels(title, 1, 2, 4.4, 0.28 * len(policies) + 0.7, sharey=True)
    for axes, name, kind, label in (
        (flips, "flips", "exact_", "share of answers that differ from recompute's"),
        (divergence, "kl", "", "mean next-token KL (nats)"),
    ):
        value, error = values_of([figures[name] for figures in policies.values()], kind)
        axes.barh(list(policies), value, xerr=error, color=BLUE, capsize=2)
        axes.set_xlabel(label)
    flips.invert_yaxis()
    yield Plot("the audit", "audit", "Exact 95% intervals for flips, and bootstrap intervals for KL.", figure)
