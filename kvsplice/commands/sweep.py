"""`sweep`: find where in the cache the effect lives."""

from __future__ import annotations

import re
from typing import Any

import click

from kvsplice.beds.core.wordings import CHOICE_PROBES
from kvsplice.beds.sweep import FAMILIES, choose_sites
from kvsplice.commands import options as shared
from kvsplice.commands.model_options import model_options, open_model
from kvsplice.render.terminal.output import print_json, say
from kvsplice.render.terminal.results import print_cost, print_sweep
from kvsplice.runner.experiment import Experiment

_PROBES = {probe.name: probe for probe in CHOICE_PROBES}


def _numbers(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int]:
    numbers: list[int] = []
    for part in text.split(",") if text is not None else ():
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise click.BadParameter(f"{part!r} is neither a number from 0 to 9999 nor a range like 8-15.")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


@click.command()
@click.option("--probe", type=click.Choice(list(_PROBES)), default="fit", show_default=True)
@click.option("--readout", type=click.Choice(["letters", "words"]), default="letters", show_default=True)
@click.option("--over", type=click.Choice(FAMILIES), multiple=True, default=FAMILIES[:2], show_default=True)
@click.option(
    "--widths", callback=_numbers, help="Band widths, as 1,4. Default: 1, and 1/6, 1/3 and 1/2 of the layers."
)
@click.option("--layers", callback=_numbers, help="Keep every part within these layers, as 8-15.")
@click.option("--heads", callback=_numbers, help="Keep every part within these K/V heads, as 0,3.")
@click.option("--items", type=int, default=30, show_default=True)
@shared.sampling_options
@model_options
@shared.output_options
def sweep(probe: str, readout: str, over: tuple[str, ...], **options: Any) -> None:
    """Localise the effect by layer, K or V, token or head.

    Repeat --over for several kinds of part. Sweeps are exploratory, and resume like beds.
    """
    as_json, sampling = options["as_json"], shared.read_sampling(options)
    experiment = Experiment(open_model(options), sampling, options["out"])
    architecture = experiment.handle.checkpoint.architecture
    shape = (architecture.layers, architecture.kv_heads)
    sites = choose_sites(over, shape, options["layers"], options["heads"], options["widths"])
    experiment.add_sweep(_PROBES[probe], readout, sites, options["items"])
    if options["dry_run"] and as_json:
        return print_json(experiment.cost())
    print_cost(experiment.cost(), err=as_json)
    if options["dry_run"]:
        return None
    results = experiment.run()
    if as_json:
        print_json(results[0])
    else:
        print_sweep(results[0])
        say(f"Stored in {experiment.folder}.", "dim")
    shared.exit_if_invalid(result["checks"] for result in results)
