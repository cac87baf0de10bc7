"""A registry entry: a bed's plan as it was registered, its amendments, and the conditions of its rules."""

from __future__ import annotations

import datetime
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import astuple, dataclass
from typing import Annotated, Any, Literal, Self

from kvsplice.prereg.document import EntryError, Prose, RegistryFile, Section, describe_mistakes, digest
from kvsplice.stats.estimate import Estimate
from pydantic import BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator, PrivateAttr, ValidationError

_FIELDS = {"mean": "value", "lo": "lo", "hi": "hi", "exact_lo": "exact_lo", "exact_hi": "exact_hi", "n": "n"}
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(
    rf"\s*({'|'.join(_FIELDS)})\s*\(\s*(\w+)\s*\)\s*({'|'.join(_COMPARISONS)})\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*"
)
_AS_TYPESET = str.maketrans({"−": "-", "≥": ">=", "≤": "<="})

MAX_ITEMS = 3_000


@dataclass(frozen=True)
class Condition:
    bound: str
    contrast: str
    comparison: str
    threshold: float

    @classmethod
    def parse(cls, text: object) -> Condition:
        match = _FORM.fullmatch(str(text).translate(_AS_TYPESET))
        if not match:
            raise ValueError(f"{text!r} is not a condition like 'lo(D) > 0.5' (bounds: {', '.join(_FIELDS)})")
        return cls(match[1], match[2], match[3], float(match[4]))

    def observed(self, contrasts: Mapping[str, Estimate]) -> float | None:
        value: float | None = getattr(contrasts[self.contrast], _FIELDS[self.bound])
        return value

    def holds(self, contrasts: Mapping[str, Estimate]) -> bool:
        """An undefined figure meets no condition."""
        value = self.observed(contrasts)
        return value is not None and bool(_COMPARISONS[self.comparison](value, self.threshold))

    def __str__(self) -> str:
        return f"{self.bound}({self.contrast}) {self.comparison} {self.threshold:g}"


Conditions = Annotated[
    list[Annotated[Condition, PlainValidator(Condition.parse), PlainSerializer(astuple)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class RegisteredSettings(Section):
    """What a run must use for its result to be the registered one. `readout` is the primary one."""

    items: int = Field(default=120, ge=1, le=MAX_ITEMS)
    readout: Literal["letters", "words", "text"] = "letters"
    seed: int = 0
    item_sets: list[int] = [1, 2]
    layout: Literal["as-generated", "template"] = "as-generated"
    replies: list[Literal["natural", "terse"]] = ["natural", "terse"]
    pool: Literal["built-in", "any"] = "built-in"


class Gate(Section):
    """A requirement that a readout must meet.

    With `withholds`, a failure hides only those contrasts, and leaves the verdict alone.
    """

    name: Prose
    when: Conditions = Field(min_length=1)
    withholds: list[str] = []


class Rule(Section):
    verdict: str = Field(pattern=r"^[A-Z][A-Z0-9-]*$")
    when: Conditions
    meaning: Prose


class StatedPlan(Section):
    """What replaces a plan's own keys `when` the answers scored after traces disagree with what the traces state.

    `withholds` are the contrasts of those scored answers.
    """

    when: Conditions = Field(min_length=1)
    withholds: list[str]
    primary_contrast: str
    gates: list[Gate]
    rules: list[Rule]


class Amendment(Section):
    """A dated change of plan. Its other keys are an entry's, and replace those of the plan before it."""

    model_config = ConfigDict(extra="allow")

    date: datetime.date
    reason: Prose = Field(min_length=1)

    def applied_to(self, table: dict[str, Any]) -> dict[str, Any]:
        """Tables are added to, so that the plan before can still be judged on what it declared."""
        changes = dict(self.model_extra or {})
        if fixed := sorted(changes.keys() & {"bed", "format_version", "amendments"}):
            raise ValueError(f"{fixed[0]}: this cannot be amended")
        for key in changes.keys() & {"settings", "cells", "python_cells", "probes", "contrasts"}:
            earlier = table.get(key, {})
            if isinstance(changes[key], dict):
                if key != "settings" and (taken := sorted(changes[key].keys() & earlier.keys())):
                    raise ValueError(f"{key}.{taken[0]}: this is declared already, so give the new one another name")
                changes[key] = earlier | changes[key]
        return table | changes


# It amends every entry, before the entry's own amendments. Its date is part of each hash.
BY_CLUSTER = Amendment(
    date=datetime.date(2026, 12, 31), reason="A verdict must hold by cluster too, since items share their questions."
)


class Entry(RegistryFile):
    """A bed's plan. `read` gives it as last amended, and `versions` as it stood at each step.

    With `min_tests`, the rules pass over a contrast that a gate withholds, as long as that many others remain.
    """

    bed: str = Field(pattern=r"^[a-z][a-z0-9_-]{0,39}$")
    hypothesis: Prose
    seen_beforehand: Prose = ""
    primary_contrast: str
    primary_probes: list[str] = []
    min_items: int = Field(30, ge=2)
    min_mass: float = Field(0.5, ge=0, le=1)
    min_tests: int | None = Field(None, ge=1)
    settings: RegisteredSettings = RegisteredSettings()
    priors: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}
    gates: list[Gate] = []
    rules: list[Rule] = []
    stated: StatedPlan | None = None
    amendments: list[Amendment] = Field([], exclude=True, max_length=100)
    _before: tuple[Self, Amendment] | None = PrivateAttr(None)
    _contrast_digests: Callable[[Collection[str]], dict[str, str]] | None = PrivateAttr(None)

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> Self:
        # A folder's copy of a custom bed may have this key, which only ever chose a table to print.
        table = {key: value for key, value in table.items() if key != "accounts"}
        entry = cls.model_validate(table)
        for index, amendment in enumerate([BY_CLUSTER, *entry.amendments], -1):
            try:
                table = amendment.applied_to(table)
                before, entry = entry, cls.model_validate(table)
            except ValueError as error:
                cause = describe_mistakes(error) if isinstance(error, ValidationError) else error
                raise EntryError(f"amendments.{index}: {cause}") from None
            entry._before = before, amendment
        return entry

    def cover(self, contrast_digests: Callable[[Collection[str]], dict[str, str]]) -> None:
        """Have every version's hash cover contrasts that are code, and that the file therefore only names.

        `contrast_digests` takes the names that a plan relies on, and gives a digest of what each contrast computes.
        """
        for version in self.versions:
            version._contrast_digests = contrast_digests

    @property
    def hash(self) -> str:
        """Of its rules and contrasts, of those that they amend, and of each amendment's date."""
        own = super().hash
        if self._contrast_digests:
            own = digest([own, self._contrast_digests({name for _, name in self.named_contrasts()})])
        if self._before is None:
            return own
        before, amendment = self._before
        return digest([before.hash, amendment.date.isoformat(), own])

    @property
    def versions(self) -> list[Self]:
        """From the plan as first written to this one."""
        return [*(self._before[0].versions if self._before else ()), self]

    @property
    def amended_by(self) -> list[Amendment]:
        """What led from each of `versions` to the next."""
        return [*self._before[0].amended_by, self._before[1]] if self._before else []

    @property
    def by_cluster(self) -> bool:
        return BY_CLUSTER in self.amended_by

    def conditions(self) -> Iterator[tuple[str, Condition]]:
        """Each condition, with its key."""
        plans: dict[str, Entry | StatedPlan] = {"": self, **({"stated.": self.stated} if self.stated else {})}
        for prefix, plan in plans.items():
            for name, lists in (("gates", [g.when for g in plan.gates]), ("rules", [r.when for r in plan.rules])):
                for index, conditions in enumerate(lists):
                    yield from ((f"{prefix}{name}.{index}.when", condition) for condition in conditions)

    def named_contrasts(self) -> Iterator[tuple[str, str]]:
        """Each contrast that the entry relies on, with the key that names it."""
        yield "primary_contrast", self.primary_contrast
        yield from ((key, condition.contrast) for key, condition in self.conditions())
        for index, gate in enumerate(self.gates):
            yield from ((f"gates.{index}.withholds", name) for name in gate.withholds)
