"""From a bed's stored measurements to its result. Needs no model and no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any, Literal

import numpy as np

from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.analysis import Analysis, Contrast
from kvsplice.beds.core.base_rates import CellFigures, base_rates
from kvsplice.beds.core.bed import Bed
from kvsplice.beds.core.classify import UNDECIDED
from kvsplice.beds.core.columns import Column
from kvsplice.beds.core.measurement import AnswerFields, Measurement
from kvsplice.beds.core.probes import THINKING, FreeText
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.prereg.entry import Entry
from kvsplice.prereg.judge import TOO_FEW, Evidence, Ruling, judge, stated_plan
from kvsplice.stats.estimate import Estimate
from kvsplice.store.checks import check_summary
from kvsplice.store.coverage import Coverage
from kvsplice.store.manifest import result_name
from kvsplice.study.registration import amendments, departures, recorded_plan, registered_bed
from kvsplice.study.results import BedResult, ContrastResult, CutTexts, ReadoutResult, TermFigure
from kvsplice.study.rows import Run

RECONSTRUCTION = "The pool, gates, thresholds and some wordings are a reconstruction: the study's are unavailable."
_PROMPTED = "Prompted reasoning: the model was asked to think step by step, outside any thinking mode."

_OPTIONAL_COLUMNS = ("donor_question", "paraphrase", "answer", "edited_answer", "donor_answer")
_ANY_READING: AnswerFields = {"log_odds": 1, "mass": 1, "text": "", "truncated": False}


@dataclass(frozen=True)
class Standing:
    """What a result owes to how its rows came about, and not to the rows themselves."""

    spliced: bool
    """Whether the splice checks passed."""
    recorded: Entry | None
    """The version of the plan that was recorded before they were measured."""
    coverage: Coverage
    departures: list[str]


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
        part=primary.part,
        primary_readout=primary_readout,
        primary_contrast=primary.primary_contrast,
        entry_hash=entry.hash,
        amendments=amendments(run, entry),
        caveat="A custom bed: its design is its author's." if registered.is_custom else RECONSTRUCTION,
        checks=checks,
        dropped=run.manifest.dropped if registered.bed.source is QUESTIONS else {},
        readouts=readouts,
    )


def analysis_for(run: Run, registered: Registered, replies: str, readout: str, count: int) -> Analysis:
    bed = registered.bed
    items = run.finished_items(bed.source.kind(replies), count, bed.design_for(readout))
    return Analysis(items, run.rows, readout, run.pool_index)


def _readout(run: Run, registered: Registered, replies: str, readout: str, count: int, spliced: bool) -> ReadoutResult:
    analysis, entry = analysis_for(run, registered, replies, readout, count), registered.entry
    name = f"{result_name(entry.bed, replies)} in {readout}"
    coverage = Coverage(name, len(analysis.items), count, run.manifest.shard)
    standing = Standing(spliced, recorded_plan(run, entry), coverage, departures(run, registered, replies, coverage))
    return readout_result(analysis, registered, standing)


def readout_result(
    analysis: Analysis, registered: Registered, standing: Standing, *, has_mass: bool = True
) -> ReadoutResult:
    """Without `has_mass`, the rows' masses are stand-ins, which are neither shown nor gated."""
    bed, entry, readout = registered.bed, registered.entry, analysis.readout
    design, spliced, coverage = bed.design_for(readout), standing.spliced, standing.coverage
    bed.analyse(analysis)
    cells: dict[str, dict[str, CellFigures]] = defaultdict(dict)
    for probed in design:
        figures = cells[probed.probe.name][probed.cell.name] = base_rates(analysis, probed)
        figures.mass = figures.mass if has_mass else None
    n, estimates = len(analysis.items), {name: contrast.estimate for name, contrast in analysis.contrasts.items()}

    def judged(plan: Entry, bounds: Callable[[Estimate], Estimate]) -> Ruling:
        contrasts = {name: bounds(estimate) for name, estimate in estimates.items()}
        scored = (
            p for p in registered.primary_under(plan) if p.probe.phase != THINKING or not stated_plan(plan, contrasts)
        )
        masses = [cells[probe.read_as(readout).name][cell.name].mass for cell, probe in scored]
        return judge(plan, Evidence(contrasts, n, spliced, min((m for m in masses if m is not None), default=None)))

    judgement, stated = judged(entry, Estimate.widest), stated_plan(entry, estimates)
    primary, recorded = (stated or entry).primary_contrast, standing.recorded
    as_registered = judged(recorded, Estimate.widest if recorded.by_cluster else replace).verdict if recorded else None
    withheld = {name for gate in judgement.gates if not gate.passed for name in gate.withholds}
    withheld.update(stated.withholds if stated else ())
    needs = missing_columns(analysis, bed)
    meaning = judgement.meaning
    if judgement.verdict == TOO_FEW and primary in needs:
        meaning = f"The primary contrast needs the pool column {needs[primary]}, so there is no verdict."
    routes = (row.route for cell, probe in design for rows in analysis.rows(probe, cell) for row in rows)
    reasoning = next(filter(None, routes), None)
    reasons, cut = list(standing.departures), cut_texts(analysis, bed, primary)
    if as_registered not in (None, judgement.verdict):
        reasons.append("an amendment that came after the data changed the verdict")
    notes = [*_readout_notes(registered, readout), *analysis.notes, *([_PROMPTED] if reasoning == "prompted" else [])]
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
        items_asked=coverage.asked,
        part=coverage.warning,
        exploratory=bool(reasons),
        departures=reasons,
        contrasts={name: _contrast(c, name in withheld, needs.get(name)) for name, c in analysis.contrasts.items()},
        cells=cells,
        cut=cut,
        moved_items=sum(bool(item.unequal_lengths) for item in analysis.items),
        reasoning=reasoning,
        notes=notes + item_notes(analysis, bed, needs),
    )


def _contrast(contrast: Contrast, withheld: bool, needs: str | None) -> ContrastResult:
    estimate = Estimate(contrast.estimate.n) if withheld else contrast.estimate
    terms, *divisor = (
        _term_figures(contrast, column) if estimate.n and not withheld else [] for column in contrast.columns
    )
    return ContrastResult(
        **asdict(estimate),
        label=contrast.label,
        unit=contrast.unit,
        post_hoc=contrast.post_hoc,
        withheld=withheld,
        needs=needs,
        flips=None if withheld else contrast.flips,
        terms=terms,
        over=divisor[0] if divisor else [],
    )


def _term_figures(contrast: Contrast, column: Column) -> list[TermFigure]:
    """An item that lacks any of the contrast's terms is left out of them all, as it is of the contrast."""
    counted = ~np.isnan([column.values for column in contrast.columns]).any(axis=0)
    return [
        TermFigure(
            sign=term.sign,
            value=float(term.values[counted].mean()),
            measure=term.measure,
            probes=[probe.name for probe in term.probes],
            cell=term.cell.name if term.cell else None,
        )
        for term in column.terms
    ]


def _readout_notes(registered: Registered, readout: str) -> list[str]:
    (primary,) = registered.readouts(None)
    return [] if readout == primary else [f"This readout is secondary: the registered primary one is {primary}."]


def cut_texts(analysis: Analysis, bed: Bed, primary: str) -> list[CutTexts]:
    """For replies and for traces, where any was cut at its token cap."""

    def primary_contrast(items: list[Item]) -> Estimate:
        subset = analysis.restricted_to(items)
        bed.analyse(subset)
        return subset.contrasts[primary].estimate

    traces = [analysis.rows(probe, cell) for cell, probe in bed.design if probe.phase == THINKING]
    by_item: dict[Literal["replies", "traces"], list[list[bool]]] = {
        "replies": [[item.truncated] for item in analysis.items],
        "traces": [[bool(row.truncated) for rows in of_item for row in rows] for of_item in zip(*traces, strict=True)],
    }
    return [
        CutTexts(
            what=what,
            cut=sum(map(sum, cuts)),
            total=sum(map(len, cuts)),
            items=sum(map(any, cuts)),
            without=primary_contrast(
                [item for item, is_cut in zip(analysis.items, cuts, strict=True) if not any(is_cut)]
            ),
            within=primary_contrast([item for item, is_cut in zip(analysis.items, cuts, strict=True) if any(is_cut)]),
        )
        for what, cuts in by_item.items()
        if any(map(any, cuts))
    ]


def item_notes(analysis: Analysis, bed: Bed, needs: Mapping[str, str]) -> list[str]:
    items = analysis.items
    answers = [analysis.given(probe, cell) for cell, probe in bed.design if isinstance(probe, FreeText)]
    undecided = sum(any(given.what == UNDECIDED for given in chain(*of_item)) for of_item in zip(*answers, strict=True))
    counts = {
        "replies were cut at the token cap, and are kept": sum(item.truncated for item in items),
        "replies are empty, so nothing of theirs is stale": sum(not item.reply_ids for item in items),
        "items have questions of unequal token length, so the reply's keys are moved": sum(
            bool(item.unequal_lengths) for item in items
        ),
        "items have no donor question, and are left out of what needs one": sum(
            not item.donor_question for item in items
        ),
        "items have a copy that lacks what tells their questions apart, and is classed as other": undecided,
    }
    notes = [f"{count} of {len(items)} {what}." for what, count in counts.items() if count]
    for column in dict.fromkeys(needs.values()):
        contrasts = ", ".join(name for name in needs if needs[name] == column)
        notes.append(f"Not measured, since no item has a usable {column}: {contrasts}.")
    return notes


def missing_columns(analysis: Analysis, bed: Bed) -> dict[str, str]:
    """The column, by the name of each contrast that no item has for want of one.

    A bed's contrasts are code, so this is found by analysing a stand-in item with and without each column.
    Only whether a contrast has any item is taken from that trial, and no figure.
    """
    empty = [name for name, contrast in analysis.contrasts.items() if not contrast.estimate.n]
    if not empty or not analysis.items:
        return {}
    lacking = [column for column in _OPTIONAL_COLUMNS if not any(getattr(item, column) for item in analysis.items)]

    def measurable_with(columns: Collection[str]) -> set[str]:
        filled: dict[str, Any] = {column: column for column in columns}
        trial = _stand_in(replace(analysis.items[0], **filled), bed, analysis.readout)
        return {name for name in empty if trial.contrasts[name].estimate.n}

    possible = measurable_with(lacking)
    needs: dict[str, str] = {}
    for column in lacking:
        lost = possible - measurable_with({*lacking} - {column})
        needs |= {name: column for name in empty if name in lost and name not in needs}
    return needs


def _stand_in(item: Item, bed: Bed, readout: str) -> Analysis:
    keys = (key for probed in bed.design_for(readout) for key in probed.keys(item))
    trial = Analysis([item], {key: Measurement(**key._asdict(), prompt="", **_ANY_READING) for key in keys}, readout)
    bed.analyse(trial)
    return trial
