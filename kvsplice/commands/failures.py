"""How a command ends when something goes wrong: with one line, and never a traceback."""

from __future__ import annotations

import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from kvsplice.documents.formats import printable
from kvsplice.interventions.errors import KvspliceError, first_line
from kvsplice.prereg.document import EntryError


class Terminated(KeyboardInterrupt):
    """SIGTERM, with which a scheduler ends a job."""


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _whole_output(), _sigterm_as_an_interrupt(), ending_with("rerun the same command"):
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (KvspliceError, EntryError, OSError, ModuleNotFoundError) as error:
            raise click.ClickException(_message(error)) from None


@contextmanager
def ending_with(remedy: str) -> Iterator[None]:
    """An interrupt says how to resume, and exits as a shell would for its signal."""
    try:
        yield
    except KeyboardInterrupt as stop:
        word, number = (
            ("Terminated", signal.SIGTERM) if isinstance(stop, Terminated) else ("Interrupted", signal.SIGINT)
        )
        click.echo(f"\n{word}. Finished work is stored: {remedy} to resume.", err=True)
        raise SystemExit(128 + number) from None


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
    except Exception as error:
        raise _Failure(_message(error)) from None


def _message(error: Exception) -> str:
    if isinstance(error, OSError):
        return printable(f"{error.filename or 'Output'}: {error.strerror or error}.")
    if isinstance(error, ModuleNotFoundError):
        return f"This needs {error.name}, which is not installed. Run: pip install -r requirements.txt"
    known = isinstance(error, KvspliceError | EntryError)
    return printable(error if known else f"Unexpected {type(error).__name__}: {first_line(error)}")


@contextmanager
def _sigterm_as_an_interrupt() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise Terminated

    with ExitStack() as stack:
        # No other thread may set a handler.
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield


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
