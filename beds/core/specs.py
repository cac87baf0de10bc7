"""The parts of a custom bed, as its TOML file gives them."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from kvsplice.beds.core.cells import Cell, RefreshedCell, StaleQuestionCell
from kvsplice.beds.core.probes import Answers, Choice, FreeText, Probe
from kvsplice.beds.core.python_cells import PythonCell
from kvsplice.beds.core.stored_names import with_stored_name
from kvsplice.beds.core.wordings import WHICH_Q
from kvsplice.prereg.document import Section
from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    StringConstraints,
    model_serializer,
    model_validator,
)

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,39}$")]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Wording = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4_000)]
Role = Literal["original", "edited", "donor", "paraphrase"]


class CellSpec(Section):
    """A cell of a custom bed. `span` is the part whose cache is from the pass on `cache`."""

    visible: Role
    cache: Role
    span: Literal["reply", "question", "differing"] = "reply"
    refresh_first: int = Field(0, ge=0, le=100_000)
    refresh_last: int = Field(0, ge=0, le=100_000)

    @model_validator(mode="after")
    def _has_something_stale(self) -> Self:
        refreshes = self.refresh_first or self.refresh_last
        if refreshes and self.span != "reply":
            raise ValueError("only a reply can be refreshed, and this cell's span is the question")
        if self.span != "reply" and self.visible == self.cache:
            raise ValueError("a stale question needs a cache that is not the visible one")
        return self

    @model_serializer(mode="wrap")
    def _as_hashed(self, serialise: SerializerFunctionWrapHandler) -> dict[str, object]:
        """In stored hashes, "question" stands for the differing tokens."""
        hashed = {"differing": {"span": "question"}, "question": {"span": "whole question"}}
        return {**serialise(self), **hashed.get(self.span, {})}

    def declare(self, name: str) -> Cell:
        roles = (name, self.visible, self.cache)
        if self.refresh_first or self.refresh_last:
            return with_stored_name(RefreshedCell(*roles, self.refresh_first, self.refresh_last))
        if self.span == "reply":
            return with_stored_name(Cell(*roles))
        return with_stored_name(StaleQuestionCell(*roles, whole=self.span == "question"))


class PythonCellSpec(Section):
    """A cell that is given as a function, with a hash of its `code`. The roles only describe what it makes."""

    code: str
    visible: Role | Literal[""] = ""
    cache: Role | Literal[""] = ""

    def declare(self, name: str) -> Cell:
        return with_stored_name(PythonCell(name, self.visible, self.cache, self.code))


class ProbeSpec(Section):
    """A probe of a custom bed.

    A choice shows its `options`. For the kind `answers`, they are scored without being shown.
    """

    text: Wording
    kind: Literal["choice", "answers", "text"] = "choice"
    options: list[Wording] = Field(["yes", "no"], min_length=2, max_length=2)
    words: Wording | None = None
    max_tokens: int | None = Field(None, ge=1, le=1_024)
    rewording: bool | None = None
    temperature: float = Field(0.0, ge=0, le=100)
    seeds: int = Field(1, ge=1, le=100)

    @property
    def misplaced_keys(self) -> list[str]:
        of_text = {"max_tokens", "rewording", "temperature", "seeds"}
        unused = {"choice": of_text, "answers": {"words", *of_text}, "text": {"options", "words"}}
        return sorted(unused[self.kind] & self.model_fields_set)

    @property
    def has_words_readout(self) -> bool:
        """Whether a yes or a no can answer it, if it is a choice."""
        return self.kind != "choice" or bool(self.words) or [o.casefold() for o in self.options] == ["yes", "no"]

    def declare(self, name: str) -> Probe:
        first, second = self.options
        rewording = self.text == WHICH_Q.text if self.rewording is None else self.rewording
        probes: dict[str, Probe] = {
            "choice": Choice(name, self.text, (first, second), self.words),
            "answers": Answers(name, self.text, (first, second)),
            "text": FreeText(
                name,
                self.text,
                self.max_tokens or 32,
                rewording,
                None if self.max_tokens else "question",
                self.temperature,
                self.seeds,
            ),
        }
        return with_stored_name(probes[self.kind])


class ContrastSpec(Section):
    """A contrast of a custom bed.

    It is `measure` of `probe` in `cell`, less that in the cell `minus`. Several probes are averaged in each item.
    For a text probe, `mentions` may take the place of `measure`: it is then the rate of answers that have that text.

    With `difference`, it is instead one contrast less another. Either may be divided by the contrast `over`.
    """

    probe: Names = Field([])
    cell: str | None = None
    minus: str | None = None
    measure: str | None = None
    mentions: Wording | None = None
    difference: list[str] = Field([], min_length=2, max_length=2)
    over: str | None = None
