"""From a bed's stored measurements to its result. Needs no model and no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace

from kvsplice.analysis.checks import check_summary
from kvsplice.analysis.item_notes import cut_texts, item_notes
from kvsplice.analysis.missing_columns import missing_columns
from kvsplice.analysis.registration import amendments, departures, recorded_plan, registered_bed
from kvsplice.analysis.results import BedResult, ContrastResult, ReadoutResult
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.analysis import Analysis, Contrast
from kvsplice.beds.core.base_rates import CellFigures, base_rates
from kvsplice.beds.core.probes import THINKING
from kvsplice.prereg.entry import Entry
from kvsplice.prereg.judge import TOO_FEW, Evidence, Judgement, judge, stated_plan
from kvsplice.stats.estimate import Estimate
from kvsplice.store.manifest import result_name
from kvsplice.store.run import Run

RECONSTRUCTION = "The pool, gates, thresholds and some wordings are a reconstruction: the study's are unavailable."
_PROMPTED = "Prompted reasoning: the model was asked to think step by step, outside any thinking mode."


def bed_results(run: Run) -> dict[str, BedResult]:
    """Every bed that the folder has been asked for, at its largest size."""
    return {name: stored_bed_result(run, name) for name in run.manifest.judged_beds}


def stored_bed_result(run: Run, name: str) -> BedResult:
    record = run.manifest.beds[name]
    return bed_result(run, registered_bed(run, record), record.replies, record.items)


def bed_result(run: Run, registered: Registered, replies: str, counts: Mapping[str, int]) -> BedResult:
    """`counts` gives, for each readout, how many of the first items to analyse."""
    entry, checks = registered.entry, check_summary(run)
    readouts = {
        readout: _readout(run, registered, replies, readout, counts[readout], checks.passed)
        for readout in sorted(counts)
    }
    primary_readout = entry.settings.readout if entry.settings.readout in readouts else min(readouts)
    primary = readouts[primary_readout]
    return BedResult(
        name=result_name(entry.bed, replies),
        bed=entry.bed,
        summary=registered.bed.summary,
        custom=registered.is_custom,
        replies=replies,
        model=run.manifest.model,
        dtype=run.manifest.dtype,
        verdict=primary.verdict,
        meaning=primary.meaning,
        registered_verdict=primary.registered_verdict,
        n=primary.n,
        exploratory=primary.exploratory,
        departures=primary.departures,
        primary_readout=primary_readout,
        primary_contrast=primary.primary_contrast,
        entry_hash=entry.hash,
        amendments=amendments(run, entry),
        caveat="A custom bed: its design is its author's." if registered.is_custom else RECONSTRUCTION,
        checks=checks,
        dropped=run.manifest.dropped if registered.bed.source.uses_pool else {},
        readouts=readouts,
    )


def analysis_for(run: Run, registered: Registered, replies: str, readout: str, count: int) -> Analysis:
    bed = registered.bed
    items = run.finished_items(bed.source.kind(replies), count, bed.design_for(readout))
    return Analysis(items, run.rows, readout, run.pool_index)


def _readout(run: Run, registered: Registered, replies: str, readout: str, count: int, spliced: bool) -> ReadoutResult:
    bed, entry = registered.bed, registered.entry
    analysis, design = analysis_for(run, registered, replies, readout, count), bed.design_for(readout)
    bed.analyse(analysis)
    cells: dict[str, dict[str, CellFigures]] = defaultdict(dict)
    for probed in design:
        cells[probed.probe.name][probed.cell.name] = base_rates(analysis, probed)
    n, estimates = len(analysis.items), {name: contrast.estimate for name, contrast in analysis.contrasts.items()}

    def judged(plan: Entry, bounds: Callable[[Estimate], Estimate]) -> Judgement:
        contrasts = {name: bounds(estimate) for name, estimate in estimates.items()}
        scored = (
            p for p in registered.primary_under(plan) if p.probe.phase != THINKING or not stated_plan(plan, contrasts)
        )
        masses = [cells[probe.read_as(readout).name][cell.name].mass for cell, probe in scored]
        return judge(plan, Evidence(contrasts, n, spliced, min((m for m in masses if m is not None), default=None)))

    judgement, stated = judged(entry, Estimate.widest), stated_plan(entry, estimates)
    primary, recorded = (stated or entry).primary_contrast, recorded_plan(run, entry)
    as_registered = judged(recorded, Estimate.widest if recorded.by_cluster else replace).verdict if recorded else None
    withheld = {name for gate in judgement.gates if not gate.passed for name in gate.withholds}
    withheld.update(stated.withholds if stated else ())
    needs = missing_columns(analysis, bed)
    meaning = judgement.meaning
    if judgement.verdict == TOO_FEW and primary in needs:
        meaning = f"The primary contrast needs the pool column {needs[primary]}, so there is no verdict."
    routes = (row.route for cell, probe in design for rows in analysis.rows(probe, cell) for row in rows)
    reasoning = next(filter(None, routes), None)
    reasons, cut = departures(run, registered, replies, n), cut_texts(analysis, bed, primary)
    if as_registered not in (None, judgement.verdict):
        reasons.append("an amendment that came after the data changed the verdict")
    notes = [*_readout_notes(registered, readout), *analysis.notes, *[_PROMPTED] * (reasoning == "prompted")]
    return ReadoutResult(
        verdict=judgement.verdict,
        meaning=meaning,
        item_verdict=judged(entry, replace).verdict,
        triad_verdict=judged(entry, Estimate.by_triad).verdict,
        registered_verdict=as_registered,
        primary_contrast=primary,
        by_stated_answers=bool(stated),
        gates=judgement.gates,
        rules=judgement.rules,
        n=n,
        items_asked=count,
        exploratory=bool(reasons),
        departures=reasons,
        contrasts={name: _contrast(c, name in withheld, needs.get(name)) for name, c in analysis.contrasts.items()},
        cells=cells,
        cut=cut,
        moved_items=sum(bool(item.unequal_lengths) for item in analysis.items),
        reasoning=reasoning,
        notes=notes + item_notes(analysis, bed, count, needs),
    )


def _contrast(contrast: Contrast, withheld: bool, needs: str | None) -> ContrastResult:
    estimate = Estimate(contrast.estimate.n) if withheld else contrast.estimate
    return ContrastResult(
        **asdict(estimate),
        label=contrast.label,
        unit=contrast.unit,
        post_hoc=contrast.post_hoc,
        withheld=withheld,
        needs=needs,
        flips=None if withheld else contrast.flips,
    )


def _readout_notes(registered: Registered, readout: str) -> list[str]:
    (primary,) = registered.readouts(None)
    return [] if readout == primary else [f"This readout is secondary: the registered primary one is {primary}."]
