"""The options of the commands that talk to a live server."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from kvsplice.commands.options import together
from kvsplice.render.terminal.output import say
from kvsplice.servers.client import Server
from kvsplice.servers.connection import KEY_VARIABLE, TIMEOUT_SECONDS

SERVER_OPTIONS = ("served_model", "key_variable", "timeout")
server_options = together(
    click.option("--served-model", metavar="NAME", help="The server's name for the model. Default: its only model."),
    click.option(
        "--key-variable", metavar="NAME", help=f"The environment variable that holds the key. Default: {KEY_VARIABLE}."
    ),
    click.option(
        "--timeout",
        type=click.IntRange(1, 86_400),
        default=TIMEOUT_SECONDS,
        show_default=True,
        metavar="SECONDS",
        help="The wait for one reply.",
    ),
)


def open_server(url: str, options: dict[str, Any]) -> Server:
    """From `server_options`. Vets the URL and the key, and sends nothing."""
    return Server(url, options["served_model"], options["key_variable"], options["timeout"])


def new_folder(kind: str) -> Path:
    """Never the last run's folder, whose stored result would be taken for the server's present state."""
    return Path("runs", f"server-{kind}-{datetime.now():%Y%m%d-%H%M%S-%f}")


def say_where(folder: Path, *, sending: bool, err: bool) -> None:
    if sending:
        say(f"Storing in {folder}. To resume, give it as --out.", "dim", err=err)
    else:
        say("Using the stored result. To test the server as it is now, choose another --out.", err=err)


@contextmanager
def resumable(folder: Path) -> Iterator[None]:
    """The same command would begin a new folder, so an interrupt names this one."""
    try:
        yield
    except KeyboardInterrupt:
        say(f"\nInterrupted. Finished work is stored: rerun with --out {folder} to resume.", err=True)
        raise SystemExit(130) from None
