"""A user's own bed: a registry entry that also declares its cells, probes and contrasts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

from kvsplice.beds.core.analysis import MENTIONS, Analysis
from kvsplice.beds.core.bed import Bed, ProbedCell, cross
from kvsplice.beds.core.classify import CLASSES
from kvsplice.beds.core.columns import Column
from kvsplice.beds.core.probes import PLACEHOLDERS
from kvsplice.beds.core.specs import CellSpec, ContrastSpec, Name, ProbeSpec, PythonCellSpec
from kvsplice.beds.items.text import PLACEHOLDER
from kvsplice.prereg.document import EntryError
from kvsplice.prereg.entry import Entry
from pydantic import Field, model_validator

MAX_CELLS, MAX_PROBES, MAX_CONTRASTS = 16, 50, 200
_UNITS = {"log_odds": "nats", "probability": "probability"}


class CustomEntry(Entry):
    stated: None = None
    cells: dict[Name, CellSpec] = Field({}, max_length=MAX_CELLS)
    python_cells: dict[Name, PythonCellSpec] = Field({}, max_length=MAX_CELLS)
    probes: dict[Name, ProbeSpec] = Field(min_length=1, max_length=MAX_PROBES)
    contrasts: dict[Name, ContrastSpec] = Field(min_length=1, max_length=MAX_CONTRASTS)

    @property
    def all_cells(self) -> dict[str, CellSpec | PythonCellSpec]:
        return {**self.cells, **self.python_cells}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not self.all_cells:
            raise ValueError("cells: Field required, unless run_bed is given them as functions")
        for key, name in self.named_contrasts():
            _require_among(key, name, self.contrasts)
        for name in self.primary_probes:
            _require_among("primary_probes", name, self.probes)
        for name, probe in self.probes.items():
            _check_probe(f"probes.{name}", probe)
            if any("{visible" in template for template in probe.declare(name).templates):
                self._require_role(f"probes.{name}", "visible", self.all_cells)
        for name, contrast in sorted(self.contrasts.items(), key=lambda pair: bool(pair[1].difference)):
            check = self._check_difference if contrast.difference else self._check_measured
            check(f"contrasts.{name}", contrast)
            _require_among(
                f"contrasts.{name}.over", contrast.over, (n for n, c in self.contrasts.items() if not c.over)
            )
        for key, condition in self.conditions():
            if condition.bound.startswith("exact") and not self._is_one_rate(self.contrasts[condition.contrast]):
                raise ValueError(
                    f"{key}: only one cell's rate has {condition.bound}, and {condition.contrast} is not one"
                )
        return self

    def _check_measured(self, key: str, contrast: ContrastSpec) -> None:
        if not contrast.probe or not contrast.cell:
            raise ValueError(f"{key}: a contrast needs a probe and a cell, or else a difference")
        for name in contrast.probe:
            _require_among(f"{key}.probe", name, self.probes)
            is_text = self.probes[name].kind == "text"
            if not contrast.mentions:
                _require_among(f"{key}.measure", self._measure(contrast), CLASSES if is_text else _UNITS)
            elif contrast.measure or not is_text:
                raise ValueError(f"{key}.mentions: this is for a text probe, and takes the place of measure")
        for name in PLACEHOLDER.findall(contrast.mentions or ""):
            _require_among(f"{key}.mentions", name, PLACEHOLDERS)
        _require_among(f"{key}.cell", contrast.cell, self.all_cells)
        _require_among(f"{key}.minus", contrast.minus, self.all_cells)
        compared = [name for name in (contrast.cell, contrast.minus) if name]
        if self._measure(contrast) in CLASSES or "{visible" in (contrast.mentions or ""):
            self._require_role(key, "visible", compared)
        if contrast.measure == "cache source":
            self._require_role(key, "cache", compared)
        for cell in (self.all_cells[name] for name in compared):
            shadowed = {
                "original": cell.visible == "original",
                "cache source": cell.cache in (cell.visible, "original"),
            }
            if shadowed.get(contrast.measure or ""):
                raise ValueError(f"{key}.measure: in one of its cells that question is classed as visible or original")

    def _require_role(self, key: str, role: str, cells: Iterable[str]) -> None:
        for name in cells:
            if not getattr(self.all_cells[name], role):
                raise ValueError(
                    f"{key}: this needs the {role} question of the cell {name}. Give it in the plan's cells, as "
                    f'{name} = {{ {role} = "edited" }}'
                )

    def _check_difference(self, key: str, contrast: ContrastSpec) -> None:
        if misplaced := sorted(contrast.model_fields_set - {"difference", "over"}):
            raise ValueError(f"{key}.{misplaced[0]}: a difference has no such setting")
        plain = [name for name, other in self.contrasts.items() if not other.over and not other.difference]
        for name in contrast.difference:
            _require_among(f"{key}.difference", name, plain)
        if len({self._unit(part) for part in self._parts(contrast)}) > 1:
            raise ValueError(f"{key}.difference: the two contrasts are in different units")

    def without_words(self) -> list[str]:
        """The choice probes that a yes or no cannot answer."""
        return [name for name, probe in self.probes.items() if not probe.has_words_readout]

    def declare(self) -> tuple[Bed, list[ProbedCell], list[ProbedCell]]:
        """The bed, the probed cells of its primary probes, and those of its primary contrast."""
        decisive = [name for part in self._parts(self.contrasts[self.primary_contrast]) for name in part.probe]
        bed = Bed(self.bed, " ".join(self.hypothesis.split()), tuple(self._design(self.probes)), self._analyse)
        return bed, self._design(self.primary_probes or decisive), self._design(decisive)

    def _design(self, probes: Iterable[str]) -> list[ProbedCell]:
        cells = [spec.declare(name) for name, spec in self.all_cells.items()]
        return list(cross(cells, *(self.probes[name].declare(name) for name in dict.fromkeys(probes))))

    def _analyse(self, analysis: Analysis) -> None:
        for name, spec in self.contrasts.items():
            plain_label = f"{' and '.join(spec.probe)}: {spec.cell}" + (f" − {spec.minus}" if spec.minus else "")
            label, values = " − ".join(spec.difference) or plain_label, self._values(analysis, spec)
            if spec.over:
                whole = self._values(analysis, self.contrasts[spec.over])
                analysis.share(name, f"{label}, ÷ {spec.over}", values, whole)
            elif self._is_one_rate(spec):
                analysis.rate(name, label, values)
            else:
                analysis.mean(name, label, values, self._unit(spec))
            if spec.cell and spec.minus and self._unit(spec) != "rate":
                cells = (self.all_cells[cell].declare(cell) for cell in (spec.cell, spec.minus))
                probes = [self.probes[probe].declare(probe) for probe in spec.probe]
                analysis.contrasts[name].flips = analysis.flips(probes, *cells)
        if not self.gates:
            analysis.notes.append("This bed declares no gate, so nothing shows that its probes work on this model.")

    def _values(self, analysis: Analysis, spec: ContrastSpec) -> Column:
        if spec.difference:
            first, second = (self._values(analysis, part) for part in self._parts(spec))
            return first - second
        assert spec.cell
        own = self._column(analysis, spec, spec.cell)
        return own - self._column(analysis, spec, spec.minus) if spec.minus else own

    def _column(self, analysis: Analysis, spec: ContrastSpec, cell_name: str) -> Column:
        probes = [self.probes[name].declare(name) for name in spec.probe]
        return analysis.pooled(self._measure(spec), probes, self.all_cells[cell_name].declare(cell_name))

    def _parts(self, spec: ContrastSpec) -> list[ContrastSpec]:
        return [self.contrasts[name] for name in spec.difference] or [spec]

    def _measure(self, spec: ContrastSpec) -> str:
        first = self._parts(spec)[0]
        if first.mentions:
            return MENTIONS + first.mentions
        return first.measure or ("visible" if self.probes[first.probe[0]].kind == "text" else "log_odds")

    def _unit(self, spec: ContrastSpec) -> str:
        return _UNITS.get(self._measure(spec), "rate")

    def _is_one_rate(self, spec: ContrastSpec) -> bool:
        is_one_answer = len(spec.probe) == 1 and self.probes[spec.probe[0]].seeds == 1
        return is_one_answer and self._unit(spec) == "rate" and not spec.minus and not spec.over


def with_differing_spans(table: dict[str, Any]) -> dict[str, Any]:
    """A stored bed's table, in which `span = "question"` meant only the tokens that differ."""
    for plan in (table, *table.get("amendments", ())):
        for cell in plan.get("cells", {}).values():
            if cell.get("span") == "question":
                cell["span"] = "differing"
    return table


def with_python_cells(table: dict[str, Any], codes: Mapping[str, str]) -> dict[str, Any]:
    """A bed's table with the cells that `codes` give the hashes of. What it says of such a cell describes it."""
    amendments = table.get("amendments")
    plans = [table, *(amendments if isinstance(amendments, list) else ())]
    undescribed = dict(codes)
    for plan in (plan for plan in plans if isinstance(plan, dict)):
        if "python_cells" in plan:
            raise EntryError("python_cells: unknown key")
        cells = plan.get("cells")
        for name in [name for name in cells if name in undescribed] if isinstance(cells, dict) else ():
            if not isinstance(roles := plan["cells"].pop(name), dict) or not roles.keys() <= {"visible", "cache"}:
                raise EntryError(f"cells.{name}: a function makes this cell, so only visible and cache may describe it")
            plan.setdefault("python_cells", {})[name] = {**roles, "code": undescribed.pop(name)}
    table["python_cells"] = table.get("python_cells", {}) | {name: {"code": code} for name, code in undescribed.items()}
    return table


def _check_probe(key: str, probe: ProbeSpec) -> None:
    templates = [("text", probe.text), ("words", probe.words or "")]
    templates += [("options", option) for option in probe.options if probe.kind == "answers"]
    for field, template in templates:
        for name in PLACEHOLDER.findall(template):
            _require_among(f"{key}.{field}", name, PLACEHOLDERS)
    if probe.misplaced_keys:
        raise ValueError(f"{key}.{probe.misplaced_keys[0]}: a {probe.kind} probe has no such setting")
    if probe.seeds > 1 and not probe.temperature:
        raise ValueError(f"{key}.seeds: several seeds need a temperature above 0")
    if probe.options[0] == probe.options[1]:
        raise ValueError(f"{key}.options: the two options are the same")


def _require_among(key: str, name: str | None, known: Iterable[str]) -> None:
    if name is not None and name not in (known := list(known)):
        raise ValueError(f"{key}: {name!r} is not one of {', '.join(known) or 'any declared'}")
