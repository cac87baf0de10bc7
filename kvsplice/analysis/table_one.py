"""Table 1: each report by cell, measured on some models and as published."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kvsplice.analysis.claims import CLAIMS, Claim, failed_gates, supplying_bed
from kvsplice.analysis.published import PUBLISHED, SOURCE
from kvsplice.analysis.results import BedResult, ReadoutResult
from kvsplice.beds.core.cells import FOUR_CELLS
from kvsplice.prereg.judge import FAILED, INVALID

FOLLOWS = {
    "SUPPORT": "cache",
    "PARTIAL": "cache, partly",
    "CACHE": "cache",
    "CACHE-READ": "cache",
    "FIT-ROUTE": "cache, inverted",
    "RECORD": "record",
    "QUOTE-ONLY": "trace",
    "DELIBERATION": "trace",
}


@dataclass(frozen=True)
class Line:
    """The four cells give the probability of the first option, or how often the visible question is given."""

    report: str
    source: str
    n: int | None = None
    own_full: float | None = None
    off_cached: float | None = None
    off_donor: float | None = None
    off_recomputed: float | None = None
    value: float | None = None
    """Of the contrast, whose 95% interval is from `lo` to `hi`."""
    lo: float | None = None
    hi: float | None = None
    unit: str = ""
    verdict: str = ""
    exploratory: bool = False
    follows: str = ""
    published: bool = False

    @property
    def cells(self) -> tuple[float | None, ...]:
        return self.own_full, self.off_cached, self.off_donor, self.off_recomputed


def table_lines(runs: Mapping[str, Mapping[str, BedResult]]) -> list[Line]:
    """`runs` holds each model's bed results, by name."""
    lines = []
    for claim in (claim for claim in CLAIMS if claim.in_table_one):
        for model, results in runs.items():
            missing = Line(claim.name, f"measured: {model}", unit=claim.unit, verdict="missing")
            lines += list(_measured(claim, results, model)) or [missing]
        n, cells, contrast, verdict, follows = PUBLISHED[claim.name]
        lines.append(
            Line(claim.name, SOURCE, n, *cells, *contrast, claim.unit, verdict, False, follows, published=True)
        )
    return lines


def _measured(claim: Claim, results: Mapping[str, BedResult], model: str) -> Iterator[Line]:
    free_text = claim.unit == "rate"
    for bed in filter(None, (supplying_bed(claim, results, suffix) for suffix in ("", "-terse"))):
        for readout in [bed.primary_readout] if free_text else sorted(bed.readouts):
            result = bed.readouts[readout]
            details = [
                "" if free_text else readout,
                "" if bed.replies == "natural" else bed.replies,
                "prompted reasoning" if result.reasoning == "prompted" else "",
                "stated answers" if result.by_stated_answers else "",
            ]
            by_cell = result.cells.get(f"{claim.probe}_words") or result.cells[claim.probe]
            figures = (by_cell[cell.name] for cell in FOUR_CELLS)
            estimates = (f.stated if result.by_stated_answers else f.visible or f.probability for f in figures)
            own_full, off_cached, off_donor, off_recomputed = (e.value if e else None for e in estimates)
            contrast, verdict = result.standing(claim.contrast), _verdict(claim, result)
            yield Line(
                report=claim.name,
                source=", ".join([f"measured: {model}", *filter(None, details)]),
                n=result.n,
                own_full=own_full,
                off_cached=off_cached,
                off_donor=off_donor,
                off_recomputed=off_recomputed,
                value=contrast.value,
                lo=contrast.lo,
                hi=contrast.hi,
                unit=contrast.unit,
                verdict=verdict,
                exploratory=result.exploratory,
                follows=FOLLOWS.get(verdict, ""),
            )


def _verdict(claim: Claim, result: ReadoutResult) -> str:
    if not claim.role or result.verdict == INVALID:
        return result.verdict
    # A choice readout's failure says nothing about free text on the same items.
    if claim.unit == "rate":
        return f"{claim.role}; {FAILED}" if failed_gates(claim, result) else claim.role
    return claim.role if result.is_finding else f"{claim.role}; {result.verdict}"
