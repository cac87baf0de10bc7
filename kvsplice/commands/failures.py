"""How a command ends when something goes wrong: with one line, and never a traceback."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import EntryError
from kvsplice.render.formats import printable


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _whole_output():
                return super().invoke(ctx)
        except (KvspliceError, EntryError) as error:
            raise click.ClickException(printable(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(printable(f"{error.filename or 'Output'}: {error.strerror or error}.")) from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Finished work is stored: rerun the same command to resume.", err=True)
            ctx.exit(130)


@contextmanager
def _whole_output() -> Iterator[None]:
    """Standard output is written whole, or the command fails."""
    original = sys.stdout
    if isinstance(getattr(original, "buffer", None), io.RawIOBase):
        # With PYTHONUNBUFFERED, a write to a full disk is cut short with no error.
        sys.stdout = open(original.fileno(), "w", 1, original.encoding, original.errors, closefd=False)  # noqa: SIM115
    try:
        yield
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            # What could not be written would fail again, and noisily, as Python exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), original.fileno())
            raise
        finally:
            sys.stdout = original
