"""`sweep`: find where in the cache the effect lives."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import click

from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.core.specs import ProbeSpec
from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.beds.custom import CustomEntry
from kvsplice.beds.sweep import DOSE_STEPS, FAMILIES, choose_sites
from kvsplice.commands import options as shared
from kvsplice.commands.options import OutputOptions, SamplingOptions, grouped, model_options, open_model
from kvsplice.documents.checks import model_cost
from kvsplice.documents.terminal import print_blocks, print_document, print_json, say
from kvsplice.interventions.effect_maps import AXES, METHODS, require_known
from kvsplice.runner.handle import ModelOptions
from kvsplice.store.manifest import MapRecord, SweepRecord
from kvsplice.study.documents.sweeps import sweep_document
from kvsplice.study.task import Experiment

_PROBES = [probe.name for probe in CHOICE_PROBES]
_ITEMS = 30


@dataclass(frozen=True)
class PartOptions:
    """Which parts of the cache are swept."""

    over: tuple[str, ...]
    widths: list[int]
    steps: int
    layers: list[int]
    heads: list[int]
    map_by: list[str]
    method: str


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int]:
    numbers: list[int] = []
    for part in text.split(",") if text is not None else ():
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise click.BadParameter(f"{part!r} is neither a number from 0 to 9999 nor a range like 8-15.")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


@click.command()
@click.option(
    "--probe", type=str, help=f"One of {', '.join(_PROBES)}, or of --bed's probes. Default: fit, or the bed's own."
)
@click.option("--bed", "bed_file", type=shared.FILE, help="A custom bed, to sweep one of its probes.")
@click.option("--readout", type=click.Choice(["letters", "words"]), default="letters", show_default=True)
@click.option("--over", type=click.Choice(FAMILIES), multiple=True, default=FAMILIES[:2], show_default=True)
@click.option(
    "--widths", callback=_numbers, help="Band widths, as 1,4. Default: 1, and 1/6, 1/3 and 1/2 of the layers."
)
@click.option("--steps", type=click.IntRange(1, 100), default=DOSE_STEPS, show_default=True, help="Of a dose sweep.")
@click.option("--layers", callback=_numbers, help="Keep every part within these layers, as 8-15.")
@click.option("--heads", callback=_numbers, help="Keep every part within these K/V heads, as 0,3.")
@click.option(
    "--map",
    "map_by",
    callback=lambda context, parameter, text: text.replace(" ", "").split(",") if text is not None else [],
    metavar="AXES",
    help=f"Store an effect map by any of {', '.join(AXES)}, as layer,position. --over then has no default.",
)
@click.option("--method", type=click.Choice(METHODS), default=METHODS[0], show_default=True, help="Of the map.")
@click.option("--items", type=int, help=f"Default: {_ITEMS}.")
@shared.sampling_options
@model_options
@shared.output_options
@grouped(parts=PartOptions, draw=SamplingOptions, model=ModelOptions, output=OutputOptions)
def sweep(
    probe: str | None,
    bed_file: Path | None,
    readout: str,
    parts: PartOptions,
    draw: SamplingOptions,
    model: ModelOptions,
    output: OutputOptions,
) -> None:
    """Localise the effect by layer, K or V, token, head, dose or reader, or in a hybrid by kind of memory.

    Repeat --over for several kinds of part. Sweeps are exploratory, and resume like beds.
    """
    as_json, sampling = output.as_json, draw.read()
    if parts.map_by:
        require_known(parts.map_by, parts.method)
        if parts.heads:
            raise click.UsageError("--heads cannot go with --map. Map by head instead.")
    elif shared.was_given("method"):
        raise click.UsageError("--method needs --map.")
    families = () if parts.map_by and not shared.was_given("over") else parts.over
    layers = tuple(sorted(set(parts.layers))) or None
    maps = [MapRecord(by=parts.map_by, method=parts.method, layers=layers, items=_ITEMS)] if parts.map_by else []
    probe, definition = _find_probe(probe, bed_file, readout)
    experiment = Experiment(open_model(model, output), sampling, output.out, output.shard)
    architecture = experiment.handle.checkpoint.architecture
    shape = (architecture.layers, architecture.kv_heads)
    sites = choose_sites(
        families,
        shape,
        parts.layers,
        parts.heads,
        parts.widths,
        steps=parts.steps,
        query_heads=architecture.heads,
        hybrid=architecture if architecture.mixers else None,
    )
    experiment.add_sweep(
        SweepRecord(
            probe=probe,
            definition=definition,
            readout=readout,
            replies=sampling.replies,
            items=_ITEMS,
            sites=sites,
            maps=maps,
        )
    )
    if shared.ends_early(experiment, output):
        return
    print_blocks(*model_cost(experiment.cost()), err=as_json)
    (result,) = experiment.run().sweeps
    if as_json:
        print_json(result)
    else:
        print_document(sweep_document(result, result.model))
        say(f"Stored in {experiment.path}.", "dim")
    shared.exit_if_invalid([result.checks])


def _find_probe(name: str | None, bed_file: Path | None, readout: str) -> tuple[str, ProbeSpec | None]:
    """The probe's name, with its definition if it is a custom bed's."""
    if bed_file is None:
        if name not in (None, *_PROBES):
            raise click.BadParameter(f"{name!r} is not one of {', '.join(_PROBES)}.", param_hint="--probe")
        return name or "fit", None
    registered = find_bed(bed_file)
    assert isinstance(registered.entry, CustomEntry)
    scored = {key: spec for key, spec in registered.entry.probes.items() if spec.kind != "text"}
    name = name or registered.decisive[0].probe.name.partition("@")[0]
    if name not in scored:
        known = ", ".join(scored) or "none"
        raise click.BadParameter(f"{name!r} is not among the bed's scored probes: {known}.", param_hint="--probe")
    if readout == "words" and not scored[name].has_words_readout:
        raise click.BadParameter(f"probes.{name} has no yes/no wording in `words`.", param_hint="--readout")
    return name, scored[name]
