"""A bed's result, a sweep's, and the cost of a dry run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from kvsplice.analysis.checks import CheckSummary
from kvsplice.analysis.results import BedResult, ReadoutResult, SweepResult
from kvsplice.prereg.judge import NOT_FINDINGS
from kvsplice.render.formats import sweep_sentences
from kvsplice.render.result_tables import overview, readout_tables, sweep_table
from kvsplice.render.terminal.output import say, table


def print_bed(result: BedResult) -> None:
    for readout, figures in result.readouts.items():
        say()
        say(f"{result.name}, {readout} readout, n = {figures.n}: {result.summary}", "bold")
        say()
        if figures.n:
            for part in readout_tables(result, readout):
                table(*part)
        for note in figures.notes:
            say(f"Note: {note}")
        _print_verdict(f"{result.name}, {readout}", figures)
    say()
    print_check_summary(result.checks)
    if dropped := "; ".join(f"{count} ({reason})" for reason, count in result.dropped.items() if count):
        say(f"Pool questions dropped: {dropped}.", "dim")
    say(result.caveat, "dim")


def print_overview(results: Sequence[BedResult]) -> None:
    say()
    table(*overview(results))


def print_check_summary(checks: CheckSummary) -> None:
    if checks.passed:
        say(f"Splice checks passed. Noise floor: {checks.noise_floor:.2g} nats in one measurement.", "dim")
    elif not checks.failed:
        say("No splice checks are recorded in this folder.", "red")
    for row in checks.failed:
        say(f"Splice check FAILED: {row.label} is {row.observed:.3g}, and must be {row.limit}.", "red")


def print_sweep(result: SweepResult) -> None:
    say(f"\nSweep of {result.name}\n", "bold")
    table(*sweep_table(result))
    for sentence in sweep_sentences(result):
        say(sentence)
    for warning in result.warnings:
        say(warning, "yellow")
    print_check_summary(result.checks)


def print_cost(cost: Mapping[str, Any], *, err: bool = False) -> None:
    jobs = f"{cost['jobs']:,} {'remote ' if cost['remote'] else ''}jobs"
    say(
        f"Cost, at most: {cost['encoded_tokens']:,} tokens encoded, {cost['decoded_tokens']:,} decoded, {jobs}.",
        err=err,
    )
    memory = f"{cost['peak_memory_gib']:.1f} GiB in {cost['dtype']}, of which {cost['weights_gib']:.1f} are weights"
    say(f"Estimated peak memory: {memory}.{'' if cost['weights_fit'] else ' The weights do not fit here.'}", err=err)


def _print_verdict(title: str, figures: ReadoutResult) -> None:
    verdict = figures.verdict
    label = f"{verdict} (exploratory)" if figures.exploratory else verdict
    say(f"Verdict ({title}): {label}. {figures.meaning}", "bold yellow" if verdict in NOT_FINDINGS else "bold")
    if figures.triad_verdict != verdict:
        say(f"With triad intervals the verdict would be {figures.triad_verdict}.", "yellow")
    if figures.exploratory:
        say(f"Exploratory because: {'; '.join(figures.departures)}.")
