"""A task on a live server."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from kvsplice.client.connection import with_retries
from kvsplice.client.server import Server
from kvsplice.runner.progress import tell
from kvsplice.runner.task import Outcome, Task, Unit
from kvsplice.store.server import ServerFolder

OnServer = TypeVar("OnServer", bound="ServerFolder[Any]")


class ServerTask(Task[OnServer, Unit, Outcome]):
    """A task on a live server, whose folder is tied to the served model."""

    server: Server

    @contextmanager
    def session(self, folder: OnServer, needed: bool, shown: bool) -> Iterator[bool]:
        if needed:
            folder.require(served_model=with_retries(lambda: self.server.model, tell))
        yield needed
