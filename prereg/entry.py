"""A registry entry: its fields, how it is read, and its hash."""

from __future__ import annotations

import hashlib
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from kvsplice.prereg.conditions import Condition
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, PrivateAttr, ValidationError

REGISTRY = Path(__file__).parent
MAX_ENTRY_BYTES = 100_000
MAX_ITEMS = 3_000

Conditions = Annotated[
    list[Annotated[Condition, PlainValidator(Condition.parse)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class EntryError(Exception):
    """An entry cannot be read. The message names the file and the key."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Document(Section):
    """A whole TOML file. Its hash ignores a byte-order mark and the kind of line ending."""

    format_version: Literal[1] = 1
    _text: str = PrivateAttr()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > MAX_ENTRY_BYTES:
                raise EntryError(f"{path} is larger than the limit of {MAX_ENTRY_BYTES:,} bytes.")
            text = path.read_text(encoding="utf-8-sig")
            document = cls.model_validate(tomllib.loads(text))
        except OSError as error:
            raise EntryError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise EntryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise EntryError(f"{path} is not valid TOML: {error}.") from None
        except ValidationError as error:
            raise EntryError(f"{path}: {describe_mistakes(error)}.") from None
        document._text = text
        return document

    @property
    def text(self) -> str:
        return self._text

    @property
    def hash(self) -> str:
        return text_hash(self._text)


class Settings(Section):
    """What a run must use for its result to be the registered one. `readout` is the primary one."""

    items: int = Field(default=120, ge=1, le=MAX_ITEMS)
    readout: Literal["letters", "words", "text"] = "letters"
    seed: int = 0
    item_sets: list[int] = [1, 2]
    layout: Literal["as-generated", "template"] = "as-generated"
    replies: list[Literal["natural", "terse"]] = ["natural", "terse"]
    pool: Literal["built-in", "any"] = "built-in"


class Gate(Section):
    """With `withholds`, a failure hides only those contrasts, and leaves the verdict alone."""

    name: str
    when: Conditions = Field(min_length=1)
    withholds: list[str] = []


class Rule(Section):
    verdict: str = Field(pattern=r"^[A-Z][A-Z0-9-]*$")
    when: Conditions
    meaning: str


class Entry(Document):
    """`accounts` says that the rules are rival accounts, whose predictions are shown side by side.

    With `min_tests`, the rules pass over a contrast that a gate withholds, as long as that many others remain.
    """

    bed: str = Field(pattern=r"^[a-z][a-z0-9_-]{0,39}$")
    hypothesis: str
    seen_beforehand: str = ""
    primary_contrast: str
    primary_probes: list[str] = []
    min_items: int = Field(30, ge=2)
    min_mass: float = Field(0.5, ge=0, le=1)
    accounts: bool = False
    min_tests: int | None = Field(None, ge=1)
    settings: Settings = Settings()
    priors: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}
    gates: list[Gate] = []
    rules: list[Rule] = []

    def conditions(self) -> Iterator[tuple[str, Condition]]:
        """Each condition, with its key."""
        for name, lists in (("gates", [g.when for g in self.gates]), ("rules", [r.when for r in self.rules])):
            for index, conditions in enumerate(lists):
                yield from ((f"{name}.{index}.when", condition) for condition in conditions)

    def named_contrasts(self) -> Iterator[tuple[str, str]]:
        """Each contrast that the entry relies on, with the key that names it."""
        yield "primary_contrast", self.primary_contrast
        yield from ((key, condition.contrast) for key, condition in self.conditions())
        for index, gate in enumerate(self.gates):
            yield from ((f"gates.{index}.withholds", name) for name in gate.withholds)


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
