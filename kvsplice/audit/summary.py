"""An audit's figures, from its stored rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from scipy.special import expit

from kvsplice.analysis.checks import check_summary
from kvsplice.audit.policies import KEEP_ALL, RECOMPUTE, window_of
from kvsplice.audit.records import Records
from kvsplice.beds.core.bed import Row
from kvsplice.stats.bootstrap import mean
from kvsplice.stats.rates import rate
from kvsplice.store.manifest import FORMAT_VERSION
from kvsplice.store.run import Run

CAVEAT = "This simulates each policy on your transcripts. It does not observe any server."


def stored_summary(run: Run) -> dict[str, Any] | None:
    """Over every case and policy in the folder."""
    records = Records(run.path)
    cases, policies = (list(dict.fromkeys(key[part] for key in records.answers)) for part in (0, 1))
    return summarise(run, records, cases, policies) if cases else None


def summarise(run: Run, records: Records, cases: Sequence[str], policies: Sequence[str]) -> dict[str, Any]:
    """Only cases with every policy count, so that the policies' rates compare."""
    done = [case for case in cases if all((case, policy) in records.answers for policy in policies)]
    return {
        "format_version": FORMAT_VERSION,
        "model": run.manifest.model,
        "settings": run.manifest.audit.model_dump() if run.manifest.audit else {},
        "n": len(done),
        "caveat": CAVEAT,
        "checks": check_summary(run),
        "policies": {policy: _policy([records.answers[case, policy] for case in done]) for policy in policies if done},
        "cases": [_case(records, case, policies) for case in done],
        "probes": _probes(records, set(done), policies),
    }


def _policy(rows: list[Row]) -> dict[str, Any]:
    def column(name: str) -> np.typing.NDArray[np.float64]:
        return np.array([row.get(name, np.nan) for row in rows], dtype=float)

    cases = np.arange(len(rows))
    return {
        "flips": asdict(rate(column("differs"), cases)),
        "kl": asdict(mean(column("kl"), cases)),
        "correct": asdict(rate(column("correct"), cases)),
        "choice_correct": asdict(rate(column("choice_correct"), cases)),
        "stale_share": float((column("stale_tokens") / column("tokens")).mean()),
    }


def _case(records: Records, case: str, policies: Sequence[str]) -> dict[str, Any]:
    described, answers = records.cases[(case,)], {policy: records.answers[case, policy] for policy in policies}
    windows = {size: answers[policy] for policy in policies if (size := window_of(policy)) is not None}
    smallest = min((size for size, row in windows.items() if not row["differs"]), default=None)
    causes = [difference["cause"] for difference in described["differences"]]
    return {
        "case": described["case"],
        "user_edits": causes.count("user"),
        "template_edits": causes.count("template"),
        "tool_calls_ignored": described["tool_calls_ignored"],
        "reference": answers[RECOMPUTE]["text"],
        "flipped_by": [policy for policy, row in answers.items() if row["differs"]],
        "smallest_window": smallest,
        "larger_window_flips": smallest is not None and any(r["differs"] for n, r in windows.items() if n > smallest),
    }


def _probes(records: Records, cases: set[str], policies: Sequence[str]) -> list[dict[str, Any]]:
    orders: dict[tuple[str, str], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for (case, policy, probe, _), row in records.probes.items():
        if case in cases and policy in policies:
            orders[probe, policy][case].append(row)
    figures = []
    for (probe, policy), by_case in orders.items():
        log_odds = [[row["log_odds"] for row in rows] for rows in by_case.values()]
        units = np.arange(len(log_odds))
        figures.append(
            {
                "probe": probe,
                "policy": policy,
                "probability": asdict(mean(np.array([expit(pair).mean() for pair in log_odds]), units)),
                "log_odds": asdict(mean(np.array([np.mean(pair) for pair in log_odds]), units)),
                "mass": float(np.median([row["mass"] for rows in by_case.values() for row in rows])),
            }
        )
    return figures


def stale_runs(records: Records, case: str, policy: str) -> list[tuple[str, bool]]:
    """The state's text in stretches, each with whether it is stale."""
    tokens = records.cases[(case,)]["keep_all_tokens" if policy == KEEP_ALL else "visible_tokens"]
    cuts = [0, *(position for span in records.answers[case, policy]["stale"] for position in span), len(tokens)]
    stretches = [("".join(tokens[cuts[i] : cuts[i + 1]]), i % 2 == 1) for i in range(len(cuts) - 1)]
    return [stretch for stretch in stretches if stretch[0]]
