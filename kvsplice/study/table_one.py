"""The lines of Table 1: each measured model beside the published figures, and other beds by their own contrasts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kvsplice.prereg.judge import FAILED, INVALID
from kvsplice.study.claims import (
    CLAIMS,
    PUBLISHED,
    SOURCE,
    Claim,
    cell_figures,
    failed_gates,
    has_claims,
    own_beds,
    supplying_bed,
)
from kvsplice.study.results import BedResult, ReadoutResult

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
class TableOneLine:
    """A row of Table 1.

    The four cells give the probability of the first option, or how often the visible question is given.
    """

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
    label: str = ""
    """What a bed's own contrast compares. It is empty in the study's rows."""
    part: str = ""
    """If the folder lacks some of the items that were asked for: how many it has, and what finishes it."""

    @property
    def cells(self) -> tuple[float | None, ...]:
        return self.own_full, self.off_cached, self.off_donor, self.off_recomputed


def table_lines(runs: Mapping[str, Mapping[str, BedResult]]) -> list[TableOneLine]:
    """`runs` holds each model's bed results, by name."""
    lines = []
    of_model = [line for model, bed in own_beds(runs) for line in _own(bed, model)]
    for claim in (claim for claim in CLAIMS if claim.in_table_one and (not of_model or has_claims(runs))):
        for model, results in runs.items():
            missing = TableOneLine(claim.name, f"measured: {model}", unit=claim.unit, verdict="missing")
            lines += list(_measured(claim, results, model)) or [missing]
        n, cells, contrast, verdict, follows, _ = PUBLISHED[claim.name]
        lines.append(
            TableOneLine(claim.name, SOURCE, n, *cells, *contrast, claim.unit, verdict, False, follows, published=True)
        )
    return lines + of_model


def _own(bed: BedResult, model: str) -> Iterator[TableOneLine]:
    """A bed by its own contrasts. Only the primary one has the verdict, unless that voids them all."""
    for readout, result in bed.readouts.items():
        for name in sorted(result.contrasts, key=lambda name: name != result.primary_contrast):
            contrast, is_primary = result.contrasts[name], name == result.primary_contrast
            role = (
                "withheld"
                if contrast.withheld
                else "secondary"
                if result.is_finding
                else f"secondary; {result.verdict}"
            )
            yield TableOneLine(
                report=f"{bed.name}: {name}",
                source=f"measured: {model}, {readout}",
                n=contrast.n,
                value=contrast.value,
                lo=contrast.lo,
                hi=contrast.hi,
                unit=contrast.unit,
                verdict=result.verdict if is_primary else role,
                exploratory=result.exploratory,
                part=result.part or "",
                label=contrast.label,
            )


def _measured(claim: Claim, results: Mapping[str, BedResult], model: str) -> Iterator[TableOneLine]:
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
            own_full, off_cached, off_donor, off_recomputed = (e.value for e in cell_figures(claim, result).values())
            contrast, verdict = result.standing(claim.contrast), _verdict(claim, result)
            yield TableOneLine(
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
                part=result.part or "",
                follows=FOLLOWS.get(verdict, ""),
            )


def _verdict(claim: Claim, result: ReadoutResult) -> str:
    if not claim.role or result.verdict == INVALID:
        return result.verdict
    # A choice readout's failure says nothing about free text on the same items.
    if claim.unit == "rate":
        return f"{claim.role}; {FAILED}" if failed_gates(claim, result) else claim.role
    return claim.role if result.is_finding else f"{claim.role}; {result.verdict}"
