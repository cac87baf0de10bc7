"""A task on a live server, which retries after an outage."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar

from kvsplice.client.connection import with_retries
from kvsplice.client.server import Server
from kvsplice.runner.progress import tell
from kvsplice.runner.task import Outcome, Progress, Task, Unit
from kvsplice.store.server import ServerFolder

OnServer = TypeVar("OnServer", bound="ServerFolder[Any]")


class ServerTask(Task[OnServer, Unit, Outcome]):
    """A task on a live server, one unit at a time."""

    server: Server
    label: ClassVar[str]
    """What the progress bar counts."""

    @abstractmethod
    def perform(self, folder: OnServer, unit: Unit) -> None:
        """Send all of a unit's requests, and then store its row.

        After an outage nobody knows what the cache holds, so this is called again from its start, and should draw
        anew whatever it draws.
        """

    @contextmanager
    def session(self, folder: OnServer, needed: bool, shown: bool) -> Iterator[bool]:
        if needed:
            folder.require(served_model=with_retries(lambda: self.server.model, tell))
        yield needed

    def measure(self, folder: OnServer, units: list[Unit], progress: Progress) -> None:
        with progress(self.label, len(units)) as bar:
            for unit in units:
                with_retries(partial(self.perform, folder, unit), bar.status)
                bar.advance(1)
