"""How a command ends when something goes wrong: with one line, and never a traceback."""

from __future__ import annotations

from typing import Any

import click

from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.entry import EntryError
from kvsplice.render.terminal.output import literal


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (KvspliceError, EntryError) as error:
            raise click.ClickException(literal(error).plain) from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Finished work is stored: rerun the same command to resume.", err=True)
            ctx.exit(130)
