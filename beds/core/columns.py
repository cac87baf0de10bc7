"""Per-item values that remember which cells' figures they are made of, so that a table can show those figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.probes import Probe
from kvsplice.stats.bootstrap import Values


@dataclass(frozen=True)
class Term:
    """One `measure` of the answers to some `probes` in a `cell`, which a contrast adds or takes away.

    A term that no one cell gives has neither probes nor a cell, and `measure` is its name.
    """

    values: Values
    measure: str
    probes: tuple[Probe, ...] = ()
    cell: Cell | None = None
    sign: int = 1


@dataclass(frozen=True)
class Column:
    """`values` [items] is the signed sum of the `terms`."""

    values: Values
    terms: tuple[Term, ...] = ()

    @classmethod
    def of(cls, values: Values, measure: str, probes: tuple[Probe, ...] = (), cell: Cell | None = None) -> Column:
        return cls(values, (Term(values, measure, probes, cell),))

    def __sub__(self, other: Column) -> Column:
        taken_away = (replace(term, sign=-term.sign) for term in other.terms)
        return Column(self.values - other.values, (*self.terms, *taken_away))

    def only(self, items: Sequence[bool]) -> Column:
        """With the other items left out."""
        return replace(self, values=np.where(items, self.values, np.nan))
