"""How a command ends when something goes wrong: with one line, and never a traceback."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from kvsplice.interventions.errors import KvspliceError, first_line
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


class _Failure(click.ClickException):
    exit_code = 2


@contextmanager
def errors_exit_with_2() -> Iterator[None]:
    """For a command whose exit code 1 is a result. No failure may then end with it, as Python's own do."""
    try:
        yield
        sys.stdout.flush()
    except SystemExit as stop:
        # rich exits with 1 when its pipe is closed.
        raise SystemExit(2 if stop.code == 1 else stop.code) from None
    except click.UsageError:
        raise
    except KvspliceError as error:
        raise _Failure(printable(error)) from None
    except OSError as error:
        raise _Failure(printable(f"{error.filename or 'Output'}: {error.strerror or error}.")) from None
    except Exception as error:
        raise _Failure(printable(f"Unexpected {type(error).__name__}: {first_line(error)}")) from None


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
