"""`bed`: run one bed, a custom one or all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import click

from kvsplice.beds.catalogue import BEDS, Registered, find_bed
from kvsplice.beds.items.source import Sampling
from kvsplice.commands import options as shared
from kvsplice.commands.options import OutputOptions, SamplingOptions, grouped, model_options, open_model
from kvsplice.documents.document import text_table
from kvsplice.documents.terminal import print_blocks, print_document, print_json, say, verbatim
from kvsplice.runner.handle import ModelOptions
from kvsplice.study.documents.beds import beds_document
from kvsplice.study.results import BedResult
from kvsplice.study.task import Experiment, obstacle


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.option("--items", type=int, help="How many items. Default: the bed's registered number.")
@click.option("--readout", type=click.Choice(["letters", "words", "both"]), help="Default: letters, the study's.")
@click.option("--verbose", is_flag=True, help="Also print every cell, contrast and gate.")
@shared.sampling_options
@model_options
@shared.output_options
@grouped(draw=SamplingOptions, model=ModelOptions, output=OutputOptions)
def bed(
    names: tuple[str, ...],
    readout: str | None,
    verbose: bool,
    draw: SamplingOptions,
    model: ModelOptions,
    output: OutputOptions,
) -> None:
    """Run a bed and print its verdict.

    NAME is a bed, your own FILE.toml, `all`, or `list` to see the beds. Beds that are run together share
    their passes. Rerun a command to resume it.
    """
    as_json = output.as_json
    if names == ("list",):
        return list_beds(as_json)
    sampling = draw.read()
    everything, several = "all" in names, names == ("all",) or len(names) > 1
    chosen = [
        find_bed(name) for name in dict.fromkeys(n for name in names for n in (BEDS if name == "all" else [name]))
    ]
    for registered in chosen:
        registered.readouts(readout)
    experiment = Experiment(open_model(model, output), sampling, output.out, output.shard)
    for registered in _runnable(chosen, sampling) if everything else chosen:
        experiment.add_bed(registered, readout)
    if shared.ends_early(experiment, output):
        return None
    results = experiment.run().beds
    if as_json:
        print_json({result.name: result for result in results} if several else results[0])
    else:
        by_name = {registered.bed.name: registered for registered in chosen}
        print_beds([(result, by_name[result.bed]) for result in results], verbose)
        verbatim(f"Stored in {experiment.path}.", "dim")
    shared.exit_if_invalid(result.checks for result in results)


def print_beds(beds: Sequence[tuple[BedResult, Registered]], verbose: bool) -> None:
    if beds:
        print_document(beds_document(beds), verbose=verbose)
    if beds and not verbose:
        say("--verbose gives every cell, contrast and gate.", "dim")


@dataclass(frozen=True)
class ListedBed:
    bed: str
    items: int
    summary: str
    hash: str
    superseded_by: str | None
    superseded: str
    """By which bed, and why."""


def list_beds(as_json: bool) -> None:
    beds = [_listed(find_bed(name)) for name in BEDS]
    if as_json:
        return print_json(beds)
    print_blocks(
        text_table(("bed", "items", "asks", "entry's hash"), ((b.bed, b.items, b.summary, b.hash[:12]) for b in beds)),
        text_table(("superseded", "by which bed, and why"), ((b.bed, b.superseded) for b in beds if b.superseded)),
    )


def _listed(registered: Registered) -> ListedBed:
    bed, entry = registered.bed, registered.entry
    successor = bed.superseded_by
    return ListedBed(
        bed.name,
        entry.settings.items,
        bed.summary,
        entry.hash,
        successor.bed if successor else None,
        str(successor or ""),
    )


def _runnable(beds: list[Registered], sampling: Sampling) -> list[Registered]:
    obstacles = {registered.bed.name: obstacle(registered.bed, sampling) for registered in beds}
    for reason in filter(None, obstacles.values()):
        say(f"Skipped: {reason}", err=True)
    return [registered for registered in beds if not obstacles[registered.bed.name]]
