"""`check-server`: does a live server answer from a cache that no longer matches the transcript?"""

from __future__ import annotations

from pathlib import Path

import click

from kvsplice.client.verdict import ServerVerdict
from kvsplice.commands import options as shared
from kvsplice.commands.failures import errors_exit_with_2
from kvsplice.commands.options import (
    ServerOptions,
    grouped,
    new_folder,
    resumable,
    say_where,
    server_options,
)
from kvsplice.documents.document import Sentence
from kvsplice.documents.terminal import print_blocks, print_document, print_json
from kvsplice.interventions.errors import KvspliceError
from kvsplice.servers.design import DEFAULT_MAX_TOKENS, CheckDesign
from kvsplice.servers.document import check_cost, check_document, meaning
from kvsplice.servers.fitting import DEFAULT_LONGEST, DEFAULT_PASSAGE
from kvsplice.servers.result import ServerCheck, read_server_check
from kvsplice.servers.rows import DEFAULT_TRIALS, MAX_TRIALS, MIN_TRIALS, CheckFolder
from kvsplice.servers.scenarios import SCENARIOS
from kvsplice.servers.task import Check


@click.command("check-server")
@click.argument("url")
@server_options
@click.option(
    "--scenario", "scenarios", type=click.Choice(list(SCENARIOS)), multiple=True, help="May be repeated. Default: all."
)
@click.option(
    "--trials",
    type=click.IntRange(MIN_TRIALS, MAX_TRIALS),
    help=f"For each scenario and each lead. Default: {DEFAULT_TRIALS}.",
)
@click.option(
    "--passage-tokens",
    type=click.IntRange(1, 100_000),
    help=f"The usual least length of a prompt. Default: {DEFAULT_PASSAGE}, fitted to the server.",
)
@click.option(
    "--longest-tokens",
    type=click.IntRange(16, 200_000),
    help=f"The greatest length that is drawn. Default: {DEFAULT_LONGEST}, or less to fit the server's context.",
)
@click.option(
    "--context-tokens", type=click.IntRange(64, 200_000), help="The server's context, for the scenario overflow."
)
@click.option(
    "--max-tokens",
    type=click.IntRange(1, 4096),
    help=f"Of each answer. A model that thinks first needs more. Default: {DEFAULT_MAX_TOKENS}.",
)
@click.option("--text-only", is_flag=True, help="Do not ask for log-probabilities.")
@click.option(
    "--risky",
    is_flag=True,
    help="Hang up and repeat prompts even if the model may be a hybrid. That can stop its server.",
)
@click.option(
    "--between-command",
    metavar="CMD",
    help="Your shell command that changes the model, such as by reloading an adapter. It runs between two requests.",
)
@click.option("--out", type=shared.PATH, metavar="DIR", help="The folder to store in or resume. Default: a new one.")
@click.option("--dry-run", is_flag=True, help="Print the number of requests, and send none.")
@shared.json_option
@grouped(design=CheckDesign, connection=ServerOptions)
def check_server(
    url: str, out: Path | None, dry_run: bool, as_json: bool, design: CheckDesign, connection: ServerOptions
) -> None:
    """Test whether a live server answers from a stale cache.

    URL is your own OpenAI-compatible endpoint, such as http://localhost:8080.
    Exits with 1 for STALE, 0 for NONE-FOUND and 2 for UNTESTED or any error.
    """
    folder = out or new_folder("check")
    with resumable(folder), errors_exit_with_2(), connection.open(url) as server:
        check = Check(server, folder, design)
        cost = check.cost()
        print_blocks(check_cost(cost, server.url), err=as_json)
        if dry_run:
            return print_json(cost) if as_json else None
        say_where(folder, sending=bool(cost.requests), err=as_json)
        result, failure = _run(check)
        # Whatever went wrong, the scenarios that were finished keep their verdicts.
        if result.scenarios:
            print_json(result) if as_json else print_document(check_document(result))
        if result.verdict not in (ServerVerdict.STALE, ServerVerdict.NONE_FOUND):
            raise failure or KvspliceError(meaning(result))
        if failure:
            print_blocks(Sentence(f"The check stopped before its end: {failure}", "caution"), err=True)
    if result.verdict is ServerVerdict.STALE:
        raise SystemExit(1)


def _run(check: Check) -> tuple[ServerCheck, KvspliceError | None]:
    """The result, or what was stored before the server failed, with that failure."""
    try:
        return check.run(), None
    except KvspliceError as failure:
        if not (check.has_stored and CheckFolder.is_at(check.path)):
            raise
        return read_server_check(check.path), failure
