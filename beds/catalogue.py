"""The beds by name, each with its registry entry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from kvsplice.beds import (
    arith,
    binding,
    conflict,
    distance,
    edit,
    explain,
    fit,
    marker,
    operand,
    own,
    reason,
    repair,
    stale_copy,
    think,
    vr,
    wording,
)
from kvsplice.beds.core.bed import Bed, ProbedCell
from kvsplice.beds.core.contrast_digests import contrast_digests
from kvsplice.beds.core.specs import PythonCellSpec
from kvsplice.beds.custom import CustomEntry, with_differing_spans, with_python_cells
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.document import REGISTRY, EntryError, Migration, read_entry_text
from kvsplice.prereg.entry import Entry

_STUDYS = (fit, own, marker, edit, vr, think, arith)
_FOLLOW_UPS = (stale_copy, conflict, explain)
_LATER = (wording, distance, operand, reason, binding, repair)
BEDS = {module.BED.name: module.BED for module in (*_STUDYS, *_FOLLOW_UPS, *_LATER)}
STUDY_BEDS = tuple(module.BED.name for module in _STUDYS)
# A custom bed may be older than a later bed of its name, so those names are not taken from it.
_RESERVED = (*(module.BED.name for module in (*_STUDYS, *_FOLLOW_UPS)), "mechanism", "all", "list", "checks")
WITHDRAWN = {
    "mechanism": "a reply fulfils a request to repeat it, so every account predicts its deciding test",
    "accounts": "its tests do not tell its three accounts apart, so its verdicts do not follow from them",
}


@dataclass(frozen=True)
class Registered:
    """A bed with its registry entry."""

    bed: Bed
    entry: Entry
    primary: list[ProbedCell]
    """What the answer-mass gate covers."""
    decisive: list[ProbedCell]
    """Once each of these probes has been measured, the entry can no longer be registered in advance."""

    @property
    def is_custom(self) -> bool:
        return isinstance(self.entry, CustomEntry)

    @property
    def python_cells(self) -> dict[str, PythonCellSpec]:
        return self.entry.python_cells if isinstance(self.entry, CustomEntry) else {}

    @property
    def probes_without_words(self) -> list[str]:
        """The choices that a yes or no cannot answer."""
        return self.entry.without_words() if isinstance(self.entry, CustomEntry) else []

    def primary_under(self, plan: Entry) -> list[ProbedCell]:
        """`primary`, as one of the entry's earlier versions had it."""
        return plan.declare()[1] if isinstance(plan, CustomEntry) else _primary(self.bed, plan)

    def readouts(self, wanted: str | None) -> tuple[str, ...]:
        """What `--readout wanted` runs; by default, the entry's primary readout."""
        default = "words" if self.entry.settings.readout == "words" else "letters"
        readouts = self.bed.readouts(wanted or default)
        if "words" in readouts and (unworded := self.probes_without_words):
            raise KvspliceError(f"probes.{unworded[0]}.words: the words readout needs a yes/no wording of this probe.")
        return readouts


def withdrawal(bed: str) -> str:
    """Why one of `WITHDRAWN` can be neither run nor judged."""
    return f"The bed {bed} is withdrawn: {WITHDRAWN[bed]}. Its stored rows still open in export, show and load_run."


@dataclass(frozen=True)
class PlanText:
    """A custom bed's TOML that is in no file."""

    text: str

    def __str__(self) -> str:
        return "The plan"


def find_bed(
    name: str | Path | PlanText, question_span: str = "question", python_cells: Mapping[str, str] | None = None
) -> Registered:
    """A built-in bed by its name, or a custom one by its file, in which `span = "question"` means `question_span`.

    `python_cells` are the hashes of the functions that make some of a custom bed's cells, by name.
    """
    if name in BEDS:
        if python_cells:
            raise KvspliceError(f"The bed {name} has its own cells. Give your cells with a plan of your own.")
        return _built_in(str(name))

    def migrate(table: dict[str, Any]) -> dict[str, Any]:
        return with_python_cells(
            with_differing_spans(table) if question_span == "differing" else table, python_cells or {}
        )

    return custom_bed(name, migrate)


def custom_bed(plan: str | Path | PlanText, migrate: Migration) -> Registered:
    """`migrate` completes the plan's table."""
    if plan in WITHDRAWN:
        raise KvspliceError(withdrawal(str(plan)))
    try:
        if isinstance(plan, PlanText):
            text = plan.text
        else:
            plan = Path(plan).expanduser()
            if plan.suffix.lower() != ".toml" and not plan.is_file():
                hint = "".join(f" Did you mean {close}?" for close in get_close_matches(str(plan), BEDS, 1))
                raise KvspliceError(f"There is no bed {str(plan)!r}.{hint} Use {', '.join(BEDS)}, or a .toml file.")
            text = read_entry_text(plan)
        custom = CustomEntry.parse(text, str(plan), migrate)
    except EntryError as error:
        raise KvspliceError(str(error)) from None
    if custom.bed in _RESERVED or custom.bed.endswith("-terse"):
        raise KvspliceError(f"{plan}: bed: the name {custom.bed!r} is taken. Choose another.")
    bed, primary, decisive = custom.declare()
    return Registered(bed, custom, primary, decisive)


def _built_in(name: str) -> Registered:
    try:
        bed, entry = BEDS[name], Entry.read(REGISTRY / f"{name}.toml")
    except EntryError as error:
        raise KvspliceError(str(error)) from None
    entry.cover(partial(contrast_digests, bed))
    primary = _primary(bed, entry)
    return Registered(bed, entry, primary, primary)


def _primary(bed: Bed, entry: Entry) -> list[ProbedCell]:
    return [probed for probed in bed.design if probed.probe.name in entry.primary_probes]
