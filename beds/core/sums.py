"""What the beds on sums share: their cells, their probes, and the reading of a reported number."""

import re
from collections.abc import Callable

import numpy as np
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import Cell
from kvsplice.beds.core.columns import Column
from kvsplice.beds.core.probes import Greedy
from kvsplice.beds.items.sums import DONOR_KINDS, Operands
from kvsplice.stats.bootstrap import Values

NO_SWAP, SWAP = Cell("no_swap", "original", "original"), Cell("swap", "original", "donor")


# A space, two digits and one more token, which shows whether the number ended there.
Y, Y_RESTATED = Greedy("y", " So y =", 4), Greedy("y_restated", "{reply} So y =", 4)


def reports(analysis: Analysis, value: Callable[[Operands], int], cell: Cell, probe: Greedy = Y) -> Values:
    """1 where the number that the model writes is the item's `value`."""
    numbers = [re.match(r"\s*([0-9]+)", rows[0].text or "") for rows in analysis.rows(probe, cell)]
    expected = [value(Operands.of(item)) for item in analysis.items]
    return np.array([bool(n and int(n[1]) == total) for n, total in zip(numbers, expected, strict=True)], float)


def moved_to(
    analysis: Analysis, value: Callable[[Operands], int], probe: Greedy = Y, kinds: tuple[str, ...] = DONOR_KINDS
) -> Column:
    """Reports of `value`, swap − no_swap, on the items whose donor differs in one of `kinds`."""
    swapped, unswapped = (
        Column.of(reports(analysis, value, cell, probe), _NAMES[value], (probe,), cell) for cell in (SWAP, NO_SWAP)
    )
    return (swapped - unswapped).only([Operands.of(item).differs_in in kinds for item in analysis.items])


def true_sum(item: Operands) -> int:
    return item.x + item.a


def donors_sum(item: Operands) -> int:
    return item.donor_x + item.donor_a


def with_donors_operand(item: Operands) -> int:
    return item.x + item.donor_a


_NAMES: dict[Callable[[Operands], int], str] = {
    true_sum: "the true y",
    donors_sum: "the donor's y",
    with_donors_operand: "own x + the donor's a",
}
