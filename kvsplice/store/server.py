"""A folder of what a live server answered. Its settings are fixed by its first row."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from kvsplice.interventions.errors import KvspliceError
from kvsplice.provenance import VERSION, now
from kvsplice.store.folder import Folder, Table, read_header

SERVER_FORMAT = 1
Settings = TypeVar("Settings", bound=BaseModel)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class ServerHeader(Frozen, Generic[Settings]):
    format_version: int = SERVER_FORMAT
    kvsplice: str = VERSION
    started: str
    """In UTC, as ISO 8601."""
    settings: Settings
    asked: list[str] = []
    """In an audit, the id of every case that was to be replayed."""
    leads_followed: bool = False
    """In a check, whether its second stage is over."""


class ServerFolder(Folder, Generic[Settings]):
    """A server's folder, whose `header` is None until work has begun. A subclass names its files and its settings."""

    HEADER: ClassVar[str]
    ROWS: ClassVar[Table[Any]]
    SHAPE: ClassVar[type[ServerHeader[Any]]]
    FORMAT: ClassVar[int] = SERVER_FORMAT
    HOLDS: ClassVar[str]
    """What a message calls its contents."""

    def __init__(self, path: Path, *, writable: bool = False) -> None:
        super().__init__(path, writable=writable)
        self.header: ServerHeader[Settings] | None
        self.header = read_header(path / self.HEADER, self.SHAPE, self.FORMAT, [self.ROWS.file])

    @classmethod
    def is_at(cls, path: Path) -> bool:
        return (path / cls.HEADER).is_file()

    @property
    def begun(self) -> ServerHeader[Settings]:
        if self.header is None:
            raise KvspliceError(f"{self.path} holds no {self.HOLDS}: it has no {self.HEADER}.")
        return self.header

    def require(self, **settings: object) -> None:
        """Refuse a folder with other settings. One that is None is not known yet."""
        differences = "; ".join(
            f"{name.replace('_', ' ')} {theirs}, not {ours}"
            for name, ours in settings.items()
            if self.header and ours not in (None, theirs := getattr(self.header.settings, name))
        )
        if differences:
            raise KvspliceError(
                f"{self.path} holds a {self.HOLDS} with {differences}. "
                "Its settings are fixed once begun: match it, or choose another --out."
            )

    def begin(self, settings: Settings, asked: Sequence[str] = ()) -> None:
        self.require(**dict(settings))
        header = self.header or self.SHAPE(format_version=self.FORMAT, started=now(), settings=settings)
        header = header.model_copy(update={"asked": list(dict.fromkeys([*header.asked, *asked]))})
        if header != self.header:
            self.header = header
            self.save(self.HEADER, header)
