"""A stored audit case, laid out to show which tokens a policy keeps stale."""

from __future__ import annotations

from typing import Any

from kvsplice.audit.policies import KEEP_DOWNSTREAM
from kvsplice.audit.records import Records
from kvsplice.audit.summary import stale_runs
from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.run import Run


def lay_out_case(records: Records, case: str, policy: str | None) -> dict[str, Any]:
    answers = {key[1]: row for key, row in records.answers.items() if key[0] == case}
    if not answers:
        known = ", ".join(key[0] for key in list(records.cases)[:3]) or "none"
        raise KvspliceError(f"This folder has no audit case {case!r}. Its cases: {known} …")
    policy = policy or (KEEP_DOWNSTREAM if KEEP_DOWNSTREAM in answers else list(answers)[-1])
    if policy not in answers:
        raise KvspliceError(f"This case has no policy {policy!r}. It has: {', '.join(answers)}.")
    return {
        "case": case,
        "policy": policy,
        "stretches": [{"text": text, "stale": stale} for text, stale in stale_runs(records, case, policy)],
        "differences": records.cases[(case,)]["differences"],
        "answers": list(answers.values()),
    }


def lay_out_cases(run: Run, summary: dict[str, Any]) -> list[dict[str, Any]]:
    records = Records(run.path)
    policy = KEEP_DOWNSTREAM if KEEP_DOWNSTREAM in summary["policies"] else None
    return [{**case, **lay_out_case(records, str(case["case"]), policy)} for case in summary["cases"]]
