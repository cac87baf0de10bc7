"""A user's own bed: a registry entry that also declares its cells, probes and contrasts."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, Self, TypeVar

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.bed import Bed, ProbedCell, cross
from kvsplice.beds.core.cells import SIX_CELLS, Cell
from kvsplice.beds.core.classify import CLASSES
from kvsplice.beds.core.probes import Choice, FreeText, Probe
from kvsplice.beds.core.wordings import CHOICE_PROBES, VR, WHICH_Q
from kvsplice.beds.items.text import PLACEHOLDER
from kvsplice.prereg.entry import Entry, Section
from kvsplice.stats.bootstrap import Values
from pydantic import Field, StringConstraints, model_validator

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,39}$")]
Wording = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4_000)]
Role = Literal["original", "edited", "donor", "paraphrase"]
Declared = TypeVar("Declared", Cell, Probe)

_PLACEHOLDERS = ("visible", "original", "edited", "donor", "reply")
_CHOICE_MEASURES = ("log_odds", "probability")
_BUILT_IN = (*SIX_CELLS, *CHOICE_PROBES, VR, WHICH_Q)


class CellSpec(Section):
    visible: Role
    cache: Role


class ProbeSpec(Section):
    text: Wording
    kind: Literal["choice", "text"] = "choice"
    options: list[Wording] = Field(["yes", "no"], min_length=2, max_length=2)
    words: Wording | None = None
    max_tokens: int = Field(32, ge=1, le=1_024)


class ContrastSpec(Section):
    """`measure` of `probe` in `cell`, less that in the cell `minus`, divided by the contrast `over`."""

    probe: str
    cell: str
    minus: str | None = None
    measure: str | None = None
    over: str | None = None


class CustomEntry(Entry):
    cells: dict[Name, CellSpec] = Field(min_length=1, max_length=16)
    probes: dict[Name, ProbeSpec] = Field(min_length=1, max_length=50)
    contrasts: dict[Name, ContrastSpec] = Field(min_length=1, max_length=200)

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        for key, name, known in self._references():
            if name is not None and name not in known:
                raise ValueError(f"{key}: {name!r} is not one of {', '.join(known) or 'any declared'}")
        for name, probe in self.probes.items():
            unused = {"options", "words"} if probe.kind == "text" else {"max_tokens"}
            if misplaced := sorted(unused & probe.model_fields_set):
                raise ValueError(f"probes.{name}.{misplaced[0]}: a {probe.kind} probe has no such setting")
            if probe.options[0] == probe.options[1]:
                raise ValueError(f"probes.{name}.options: the two options are the same")
        for name, contrast in self.contrasts.items():
            for cell in (self.cells[key] for key in (contrast.cell, contrast.minus) if key):
                shadowed = {
                    "original": cell.visible == "original",
                    "cache source": cell.cache in (cell.visible, "original"),
                }
                if shadowed.get(contrast.measure or ""):
                    raise ValueError(
                        f"contrasts.{name}.measure: in one of its cells that question is classed as visible or original"
                    )
        for key, condition in self.conditions():
            contrast = self.contrasts[condition.contrast]
            is_rate = self.probes[contrast.probe].kind == "text" and not contrast.minus and not contrast.over
            if condition.bound.startswith("exact") and not is_rate:
                raise ValueError(
                    f"{key}: only one cell's rate has {condition.bound}, and {condition.contrast} is not one"
                )
        return self

    def _references(self) -> Iterator[tuple[str, str | None, list[str]]]:
        """Each name that the entry uses, with its key and the names that it may be."""
        yield from ((key, name, list(self.contrasts)) for key, name in self.named_contrasts())
        yield from (("primary_probes", name, list(self.probes)) for name in self.primary_probes)
        for name, probe in self.probes.items():
            for key, text in (("text", probe.text), ("words", probe.words or "")):
                yield from ((f"probes.{name}.{key}", found, [*_PLACEHOLDERS]) for found in PLACEHOLDER.findall(text))
        plain = [name for name, contrast in self.contrasts.items() if contrast.over is None]
        for name, contrast in self.contrasts.items():
            yield f"contrasts.{name}.probe", contrast.probe, list(self.probes)
            yield f"contrasts.{name}.cell", contrast.cell, list(self.cells)
            yield f"contrasts.{name}.minus", contrast.minus, list(self.cells)
            yield f"contrasts.{name}.over", contrast.over, plain
            is_choice = self.probes[contrast.probe].kind == "choice"
            yield f"contrasts.{name}.measure", contrast.measure, list(_CHOICE_MEASURES if is_choice else CLASSES)

    def without_words(self) -> list[str]:
        """The choice probes that a yes or no cannot answer."""
        return [
            name
            for name, probe in self.probes.items()
            if [option.casefold() for option in probe.options] != ["yes", "no"] and not probe.words
        ]

    def declare(self) -> tuple[Bed, list[ProbedCell], list[ProbedCell]]:
        """The bed, its primary design, and those of its primary contrast."""
        cells = {name: _stored(Cell(name, spec.visible, spec.cache)) for name, spec in self.cells.items()}
        probes = {name: _stored(_probe(name, spec)) for name, spec in self.probes.items()}

        def measure_of(spec: ContrastSpec) -> str:
            return spec.measure or ("log_odds" if isinstance(probes[spec.probe], Choice) else "visible")

        def column(analysis: Analysis, spec: ContrastSpec, cell: str) -> Values:
            readers = {"log_odds": analysis.log_odds, "probability": analysis.probability}
            if (measure := measure_of(spec)) in readers:
                return readers[measure](probes[spec.probe], cells[cell])
            return analysis.gives(measure, probes[spec.probe], cells[cell])

        def values(analysis: Analysis, spec: ContrastSpec) -> Values:
            return column(analysis, spec, spec.cell) - (column(analysis, spec, spec.minus) if spec.minus else 0)

        def analyse(analysis: Analysis) -> None:
            for name, spec in self.contrasts.items():
                label = f"{spec.probe}: {spec.cell}" + (f" − {spec.minus}" if spec.minus else "")
                unit = {"log_odds": "nats", "probability": "probability"}.get(measure_of(spec), "rate")
                if spec.over:
                    whole = values(analysis, self.contrasts[spec.over])
                    analysis.share(name, f"{label}, ÷ {spec.over}", values(analysis, spec), whole)
                elif unit == "rate" and not spec.minus:
                    analysis.rate(name, label, values(analysis, spec))
                else:
                    analysis.mean(name, label, values(analysis, spec), unit)

        primary = self.primary_probes or [self.contrasts[self.primary_contrast].probe]
        bed = Bed(self.bed, " ".join(self.hypothesis.split()), cross(cells.values(), *probes.values()), analyse)
        decisive = cross(cells.values(), probes[self.contrasts[self.primary_contrast].probe])
        return bed, list(cross(cells.values(), *(probes[name] for name in primary))), list(decisive)


def _probe(name: str, spec: ProbeSpec) -> Probe:
    if spec.kind == "text":
        return FreeText(name, spec.text, spec.max_tokens, fuzzy=spec.text == WHICH_Q.text)
    return Choice(name, spec.text, (spec.options[0], spec.options[1]), spec.words)


def meaning(stored_name: str) -> str:
    """A stored cell's or probe's name, reduced to what it measures: renaming does not change this."""
    base = stored_name.removesuffix("_words")
    digests = {declared.name: _digest(declared) for declared in _BUILT_IN}
    return digests.get(base, base.rpartition("@")[2]) + stored_name[len(base) :]


def _stored(declared: Declared) -> Declared:
    """Named after its definition too, so that two meanings of one name never share measurements."""
    return declared if declared in _BUILT_IN else replace(declared, name=f"{declared.name}@{_digest(declared)}")


def _digest(declared: Cell | Probe) -> str:
    definition = (declared.visible, declared.source) if isinstance(declared, Cell) else _definition(declared)
    return hashlib.sha256(repr(definition).encode()).hexdigest()[:8]


def _definition(probe: Probe) -> tuple[object, ...]:
    """Spelled out, because stored names must outlive any change to these classes."""
    if isinstance(probe, Choice):
        return ("choice", probe.text, probe.options, probe.words)
    assert isinstance(probe, FreeText)
    return ("text", probe.text, probe.max_tokens)
