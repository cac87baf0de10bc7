"""What stands around every result: the splice checks, where a run came from, and what work would cost."""

from __future__ import annotations

from collections.abc import Iterable

from kvsplice.documents.document import Block, Details, Document, Exhibit, Sentence, TextTable, sentences, text_table
from kvsplice.prereg.tolerances import CheckOutcome, read_tolerances
from kvsplice.runner.dry_run import ModelCost
from kvsplice.store.checks import CheckSummary, check_summary
from kvsplice.store.model import IDENTITY, ModelFolder


def check_table(outcomes: Iterable[CheckOutcome]) -> TextTable:
    rows = (("pass" if o.passed else "FAIL", o.label, f"{o.observed:.3g}", o.limit) for o in outcomes)
    return text_table(("", "splice check", "observed", "must be"), rows)


def check_alarms(checks: CheckSummary) -> list[Sentence]:
    """Empty if the checks passed."""
    failed = [
        f"Splice check FAILED: {row.label} is {row.observed:.3g}, and must be {row.limit}." for row in checks.failed
    ]
    return [] if checks.passed else sentences(failed or ["No splice checks are recorded in this folder."], "alarm")


def check_notes(checks: CheckSummary) -> list[Sentence]:
    """Empty unless they passed."""
    floor = checks.noise_floor
    return (
        [Sentence(f"Splice checks passed. Noise floor: {floor:.2g} nats in one measurement.", "note")]
        if checks.passed
        else []
    )


def provenance_document(run: ModelFolder, label: str) -> Document:
    manifest, blocks = run.manifest, list[Block](check_alarms(check_summary(run)))
    for record in manifest.checks:
        where = f"On {record.setup['device']} ({record.setup['backend']})"
        blocks.append(Sentence(f"{where}, the noise floor is {record.measured['noise_floor']:.2g} nats."))
        blocks.append(check_table(read_tolerances().judge(record.measured, manifest.dtype)))
    facts = [
        *(
            (key.replace("_", " "), value)
            for key in (*IDENTITY, "shard", "backend", "commit")
            if (value := getattr(manifest, key)) not in (None, "")
        ),
        ("versions", ", ".join(f"{name} {version}" for name, version in manifest.versions.items())),
        *(("questions dropped", f"{count}: {reason}") for reason, count in manifest.dropped.items()),
    ]
    calls = (
        (
            call.started,
            call.task,
            getattr(call, "device", ""),
            call.commit or "",
            ("interrupted" if call.seconds is None else ""),
        )
        for call in manifest.invocations
    )
    log: list[Block] = [
        text_table(("started", "task", "device", "commit", ""), calls),
        text_table(("entry", "hash"), manifest.registry.items()),
    ]
    blocks += [
        Exhibit("figures"),
        text_table(("fact", "value"), facts),
        Details("Invocations and registry hashes", log),
    ]
    return Document(blocks, "Checks and provenance", label)


def model_cost(cost: ModelCost) -> list[Sentence]:
    jobs = f"{cost['jobs']:,} {'remote ' if cost['remote'] else ''}job{('s' if cost['jobs'] != 1 else '')}"
    memory = f"{cost['peak_memory_gib']:.1f} GiB in {cost['dtype']}, of which {cost['weights_gib']:.1f} are weights"
    return [
        Sentence(
            f"Cost, at most: {cost['encoded_tokens']:,} tokens encoded, {cost['decoded_tokens']:,} decoded, {jobs}."
        ),
        Sentence(f"Estimated peak memory: {memory}.{'' if cost['weights_fit'] else ' The weights do not fit here.'}"),
    ]
