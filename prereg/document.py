"""A TOML file of the registry: how it is read, and a hash that covers its rules and not its prose."""

from __future__ import annotations

import hashlib
import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

REGISTRY = Path(__file__).parent
MAX_ENTRY_BYTES = 100_000
_TOO_LARGE = f"it is larger than the limit of {MAX_ENTRY_BYTES:,} bytes"

Migration = Callable[[dict[str, Any]], dict[str, Any]]
Prose = Annotated[str, Field(exclude=True)]
"""Words for the reader, which decide nothing and so are in no hash."""


class EntryError(Exception):
    """An entry cannot be read. The message names the file and the key."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class RegistryFile(Section):
    """A whole TOML file."""

    format_version: Literal[1] = 1
    _text: str = PrivateAttr("")

    @classmethod
    def read(cls, path: Path, migrate: Migration = dict) -> Self:
        return cls.parse(read_entry_text(path), str(path), migrate)

    @classmethod
    def parse(cls, text: str, origin: str, migrate: Migration = dict) -> Self:
        """`origin` is what a message calls the text. `migrate` turns its table into today's terms."""
        try:
            if len(text.encode()) > MAX_ENTRY_BYTES:
                raise EntryError(_TOO_LARGE)
            document = cls.from_table(migrate(tomllib.loads(text)))
        except tomllib.TOMLDecodeError as error:
            raise EntryError(f"{origin} is not valid TOML: {error}.") from None
        except ValidationError as error:
            raise EntryError(f"{origin}: {describe_mistakes(error)}.") from None
        except EntryError as error:
            raise EntryError(f"{origin}: {error}.") from None
        document._text = text
        return document

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> Self:
        return cls.model_validate(table)

    @property
    def text(self) -> str:
        return self._text

    @property
    def hash(self) -> str:
        """Of its rules. A key at its default is left out, so that a later release can add keys."""
        return digest(self.model_dump(mode="json", exclude_defaults=True))


def read_entry_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_ENTRY_BYTES:
            raise EntryError(f"{path}: {_TOO_LARGE}.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EntryError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise EntryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def digest(value: object) -> str:
    return text_hash(json.dumps(value, sort_keys=True))


def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def describe_mistakes(error: ValidationError) -> str:
    """The first few mistakes, each after its dotted key."""
    mistakes = [
        (".".join(map(str, mistake["loc"])), mistake["msg"].removeprefix("Value error, "), mistake["type"])
        for mistake in error.errors()[:3]
    ]
    return "; ".join(
        f"{key}: unknown key" if kind == "extra_forbidden" else f"{key}: {text}" if key else text
        for key, text, kind in mistakes
    )
