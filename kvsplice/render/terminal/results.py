"""A bed's result, a sweep's, and the cost of a dry run."""

from __future__ import annotations

from collections.abc import Sequence

from kvsplice.analysis.checks import CheckSummary
from kvsplice.analysis.results import BedResult, SweepResult
from kvsplice.beds.catalogue import Registered
from kvsplice.prereg.judge import INCONCLUSIVE
from kvsplice.render import plain
from kvsplice.render.causes import explanation
from kvsplice.render.formats import sweep_sentences
from kvsplice.render.result_tables import readout_tables, sweep_table
from kvsplice.render.terminal.output import say, table
from kvsplice.runner.dry_run import Cost

_LEGEND = (
    "A cell is one pairing of visible text and cache. Brackets hold 95% intervals over items. "
    "Nats are units of log-odds."
)


def print_beds(beds: Sequence[tuple[BedResult, Registered]], *, verbose: bool = False) -> None:
    """The results of one folder: each verdict before its figures, and then what they have in common."""
    if not beds:
        return
    results = [result for result, _ in beds]
    if len(beds) > 1:
        _print_verdicts(results)
    for result, registered in beds:
        _print_answer(result, registered)
        if verbose:
            _print_details(result)
    print_check_summary(results[0].checks)
    dropped = {reason: count for result in results for reason, count in result.dropped.items() if count}
    if verbose and dropped:
        say(f"Pool questions dropped: {'; '.join(f'{count} ({reason})' for reason, count in dropped.items())}.", "dim")
    for caveat in dict.fromkeys(result.caveat for result in results):
        say(caveat, "dim")
    say(_LEGEND + ("" if verbose else " --verbose gives every cell, contrast and gate."), "dim")


def print_check_summary(checks: CheckSummary) -> None:
    if checks.passed:
        say(f"Splice checks passed. Noise floor: {checks.noise_floor:.2g} nats in one measurement.", "dim")
    elif not checks.failed:
        say("No splice checks are recorded in this folder.", "red")
    for row in checks.failed:
        say(f"Splice check FAILED: {row.label} is {row.observed:.3g}, and must be {row.limit}.", "red")


def print_sweep(result: SweepResult) -> None:
    say(f"\nSweep of {result.name}\n", "bold")
    for warning in result.warnings:
        say(warning, "yellow")
    for sentence in sweep_sentences(result):
        say(sentence)
    say()
    table(*sweep_table(result))
    print_check_summary(result.checks)


def print_cost(cost: Cost, *, err: bool = False) -> None:
    jobs = f"{cost['jobs']:,} {'remote ' if cost['remote'] else ''}jobs"
    say(
        f"Cost, at most: {cost['encoded_tokens']:,} tokens encoded, {cost['decoded_tokens']:,} decoded, {jobs}.",
        err=err,
    )
    memory = f"{cost['peak_memory_gib']:.1f} GiB in {cost['dtype']}, of which {cost['weights_gib']:.1f} are weights"
    say(f"Estimated peak memory: {memory}.{'' if cost['weights_fit'] else ' The weights do not fit here.'}", err=err)


def _print_verdicts(results: Sequence[BedResult]) -> None:
    rows = (
        (bed.name, result.verdict + " (exploratory)" * result.exploratory, readout, result.n, bed.summary)
        for bed in results
        for readout, result in plain.findings_first(bed)[:1]
    )
    table(("bed", "verdict", "readout", "n", "asks"), rows)


def _print_answer(bed: BedResult, registered: Registered) -> None:
    readouts = plain.findings_first(bed)
    for readout, result in readouts:
        label = result.verdict + " (exploratory)" * result.exploratory
        style = "bold" if result.is_finding and result.verdict != INCONCLUSIVE else "yellow"
        say(f"Verdict ({bed.name}, {readout}): {label}. {explanation(registered, readout, result)}", style)
        if result.n:
            say(plain.primary_sentence(result) + ("" if result.is_finding else " It is not evidence."))
        for caveat in plain.caveats(registered, bed, readout):
            say(caveat)
        say()
    readout, result = readouts[0]
    say(f"{bed.name}, {readout} readout: {bed.summary}", "bold")
    table(*plain.cells_table(registered, readout, result))
    if (flips := plain.flips_table(result)).rows:
        table(*flips)
    for note in filter(None, (*result.notes, plain.superseded_note(registered.bed))):
        say(f"Note: {note}", "dim")
    say()


def _print_details(bed: BedResult) -> None:
    readouts = plain.findings_first(bed)
    printed = readouts[0][1].notes
    for readout, result in readouts:
        if result.n:
            say(f"{bed.name}, {readout} readout, n = {result.n}, in full\n", "bold")
            for part in readout_tables(bed, readout):
                table(*part)
        for note in (note for note in result.notes if note not in printed):
            say(f"Note: {note}\n", "dim")
