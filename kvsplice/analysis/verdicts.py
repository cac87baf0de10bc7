"""From a bed's stored measurements to its result. Needs no model and no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict

from kvsplice.analysis.checks import check_summary
from kvsplice.analysis.item_notes import cut_texts, item_notes
from kvsplice.analysis.missing_columns import missing_columns
from kvsplice.analysis.registration import departures, registered_bed
from kvsplice.analysis.results import BedResult, ContrastResult, ReadoutResult
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.analysis import Analysis, Contrast
from kvsplice.beds.core.base_rates import CellFigures, base_rates
from kvsplice.prereg.judge import TOO_FEW, judge
from kvsplice.stats.estimate import Estimate
from kvsplice.store.manifest import result_name
from kvsplice.store.run import Run

RECONSTRUCTION = "The pool, gates, thresholds and some wordings are a reconstruction: the study's are unavailable."
_PROMPTED = "Prompted reasoning: the model was asked to think step by step, outside any thinking mode."


def bed_results(run: Run) -> dict[str, BedResult]:
    """Every bed that the folder has been asked for, at its largest size."""
    return {name: stored_bed_result(run, name) for name in run.manifest.beds}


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
        n=primary.n,
        exploratory=primary.exploratory,
        departures=primary.departures,
        primary_readout=primary_readout,
        primary_contrast=entry.primary_contrast,
        entry_hash=entry.hash,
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
    masses = [cells[probe.read_as(readout).name][cell.name].mass for cell, probe in registered.primary]
    n, lowest_mass = len(analysis.items), min((mass for mass in masses if mass is not None), default=None)
    estimates = {name: contrast.estimate for name, contrast in analysis.contrasts.items()}
    judgement = judge(entry, estimates, n=n, lowest_mass=lowest_mass, spliced=spliced)

    withheld = {name for gate in judgement.gates if not gate.passed for name in gate.withholds}
    needs = missing_columns(analysis, bed)
    meaning = judgement.meaning
    if judgement.verdict == TOO_FEW and entry.primary_contrast in needs:
        meaning = f"The primary contrast needs the pool column {needs[entry.primary_contrast]}, so there is no verdict."
    routes = (row.route for cell, probe in design for rows in analysis.rows(probe, cell) for row in rows)
    reasoning = next(filter(None, routes), None)
    reasons, cut = departures(run, registered, replies, n), cut_texts(analysis, registered)
    notes = [*_readout_notes(registered, readout), *analysis.notes, *[_PROMPTED] * (reasoning == "prompted")]
    if bed.steers and (fitted := run.manifest.directions.get(result_name(readout, replies))):
        layers = f"layers {fitted.layers[0]} to {fitted.layers[-1]}"
        notes.append(
            f"The vector is in the values of {layers}, and was fitted on half of the first {fitted.items} items."
        )
        if fitted.items != count:
            reasons.append(f"the vector was fitted when the run had {fitted.items} items")
    return ReadoutResult(
        verdict=judgement.verdict,
        meaning=meaning,
        triad_verdict=judgement.triad_verdict,
        gates=judgement.gates,
        rules=judgement.rules,
        predictions=judgement.predictions,
        n=n,
        items_asked=count,
        exploratory=bool(reasons),
        departures=reasons,
        contrasts={name: _contrast(c, name in withheld, needs.get(name)) for name, c in analysis.contrasts.items()},
        cells=cells,
        cut=cut,
        moved_items=sum(bool(item.unequal_lengths) for item in analysis.items),
        reasoning=reasoning,
        notes=notes + item_notes(analysis.items, count, needs),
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
    )


def _readout_notes(registered: Registered, readout: str) -> list[str]:
    (primary,) = registered.readouts(None)
    return [] if readout == primary else [f"This readout is secondary: the registered primary one is {primary}."]
