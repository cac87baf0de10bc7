"""`check`: is the splice right on this model, and what can the model do?"""

from __future__ import annotations

import click

from kvsplice.commands import options as shared
from kvsplice.commands.options import OutputOptions, grouped, model_options, open_model
from kvsplice.documents.checks import check_table
from kvsplice.documents.document import sentences, text_table
from kvsplice.documents.terminal import print_blocks, print_json, say
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.runner.handle import ModelOptions
from kvsplice.study.readouts import remedy, try_readouts


@click.command()
@model_options
@shared.layout_option
@shared.json_option
@grouped(model=ModelOptions, output=OutputOptions)
def check(model: ModelOptions, output: OutputOptions) -> None:
    """Check the splice, and see which readouts a model can do.

    Runs the proof and the checks anew, even if they have passed before. Exits with 1 if a splice check fails.
    """
    handle = open_model(model, output, anew=True)
    record = handle.checks()
    rows = read_tolerances().judge(record.measured, handle.dtype)
    readouts = try_readouts(handle) if record.passed else []
    proof = handle.checkpoint.architecture.proof
    if output.as_json:
        setup = {"model": handle.checkpoint.name, "dtype": handle.dtype, **record.setup}
        figures = {"noise_floor": record.measured["noise_floor"], "checks": rows, "readouts": readouts}
        print_json({**setup, "passed": record.passed, **figures, "proof": proof})
    else:
        usable = ((r["readout"], "yes" if r["usable"] else "no", r["evidence"]) for r in readouts)
        print_blocks(check_table(rows), text_table(("readout", "usable", ""), usable))
        print_blocks(*sentences([remedy(readouts)]))
        say(f"Noise floor: {record.measured['noise_floor']:.2g} nats, in {handle.dtype} on {record.setup['device']}.")
        for capability, cause in proof.lacks.items():
            say(f"This model lacks {capability.replace('_', ' ')}: {cause}.")
        if handle.chat.spaced_answers:
            say("The model writes a space before its answers, unlike its template, so they are read with one.")
        say("The splice checks pass." if record.passed else "INVALID: a splice check fails here.", "bold")
    if not record.passed:
        raise SystemExit(1)
