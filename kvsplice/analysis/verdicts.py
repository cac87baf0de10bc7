"""From stored measurements to verdicts. Needs no model and no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from kvsplice.analysis.checks import check_summary
from kvsplice.analysis.registration import departures, registered_bed
from kvsplice.beds.catalogue import Registered
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.base_rates import base_rates
from kvsplice.beds.core.bed import ProbedCell
from kvsplice.beds.items.item import Item, item_kind
from kvsplice.beds.sweep import analyse_sweep, sweep_design
from kvsplice.prereg.judge import judge
from kvsplice.stats.estimate import Estimate
from kvsplice.store.manifest import FORMAT_VERSION, SweepRecord, result_name
from kvsplice.store.run import Run

Result = dict[str, Any]

_SWEEP_MASS = 0.5
RECONSTRUCTION = "The pool, gates, thresholds and some wordings are a reconstruction: the study's are unavailable."


def bed_results(run: Run) -> dict[str, Result]:
    """Every bed that the folder has been asked for, at its largest size."""
    return {name: stored_bed_result(run, name) for name in run.manifest.beds}


def stored_bed_result(run: Run, name: str) -> Result:
    record = run.manifest.beds[name]
    return bed_result(run, registered_bed(run, record), record.replies, record.items)


def bed_result(run: Run, registered: Registered, replies: str, counts: Mapping[str, int]) -> Result:
    """`counts` gives, for each readout, how many of the first items to analyse."""
    entry, checks = registered.entry, check_summary(run)
    readouts = {
        readout: _readout(run, registered, replies, readout, counts[readout], checks.passed)
        for readout in sorted(counts)
    }
    primary = entry.settings.readout if entry.settings.readout in readouts else next(iter(readouts))
    return {
        "format_version": FORMAT_VERSION,
        "name": result_name(entry.bed, replies),
        "bed": entry.bed,
        "summary": registered.bed.summary,
        "custom": registered.is_custom,
        "replies": replies,
        "model": run.manifest.model,
        "dtype": run.manifest.dtype,
        **{key: readouts[primary][key] for key in ("verdict", "meaning", "n", "exploratory", "departures")},
        "primary_readout": primary,
        "primary_contrast": entry.primary_contrast,
        "entry_hash": entry.hash,
        "caveat": "A custom bed: its design is its author's." if registered.is_custom else RECONSTRUCTION,
        "checks": checks,
        "dropped": {} if registered.bed.draw else run.manifest.dropped,
        "readouts": readouts,
    }


def sweep_results(run: Run) -> dict[str, Result]:
    return {name: sweep_result(run, name, record) for name, record in run.manifest.sweeps.items()}


def sweep_result(run: Run, name: str, record: SweepRecord) -> Result:
    probe = record.read_probe
    items = _complete(run, item_kind(record.replies), record.items, sweep_design(probe, ()))
    figures = analyse_sweep(Analysis(items, run.rows, record.readout, ()), probe, record.sites)
    lo, hi = figures["full_effect"]["lo"], figures["full_effect"]["hi"]
    warnings = {
        "The full effect's interval touches 0, so there is nothing to localise.": lo is None or lo <= 0 <= hi,
        "The model mostly does not answer in the format asked.": (figures["mass"] or 0) < _SWEEP_MASS,
    }
    return {
        "format_version": FORMAT_VERSION,
        "name": name,
        "probe": probe.name,
        "model": run.manifest.model,
        "n": len(items),
        "exploratory": True,
        "method": "cache surgery: the reply's other layers stay frozen and do not respond",
        "checks": check_summary(run),
        "warnings": [warning for warning, holds in warnings.items() if holds],
        **figures,
    }


def analysis_for(run: Run, registered: Registered, replies: str, readout: str, count: int) -> Analysis:
    bed = registered.bed
    items = _complete(run, bed.name if bed.draw else item_kind(replies), count, bed.design_for(readout))
    return Analysis(items, run.rows, readout, run.pool_questions)


def _complete(run: Run, kind: str, count: int, design: Sequence[ProbedCell]) -> list[Item]:
    """An interrupted run's unfinished items are left out whole, so that all cells share their items."""
    items = run.first_items(kind, count)
    return [item for item in items if all(key in run.rows for probed in design for key in probed.keys(item))]


def _readout(run: Run, registered: Registered, replies: str, readout: str, count: int, spliced: bool) -> Result:
    analysis = analysis_for(run, registered, replies, readout, count)
    registered.bed.analyse(analysis)
    cells: dict[str, dict[str, Any]] = defaultdict(dict)
    for probed in registered.bed.design_for(readout):
        cells[probed.probe.name][probed.cell.name] = base_rates(analysis, probed)
    masses = [cells[probe.read_as(readout).name][cell.name].get("mass") for cell, probe in registered.primary]
    estimates = {name: contrast.estimate for name, contrast in analysis.contrasts.items()}
    n, lowest_mass = len(analysis.items), min((mass for mass in masses if mass is not None), default=None)
    judgement = judge(registered.entry, estimates, n=n, lowest_mass=lowest_mass, spliced=spliced)
    withheld = {name for gate in judgement["gates"] if not gate["passed"] for name in gate["withholds"]}
    reasons = departures(run, registered, replies, n)
    return {
        **judgement,
        "n": n,
        "items_asked": count,
        "exploratory": bool(reasons),
        "departures": reasons,
        "contrasts": {
            name: {
                "label": contrast.label,
                "unit": contrast.unit,
                "post_hoc": contrast.post_hoc,
                "withheld": name in withheld,
                **asdict(Estimate(contrast.estimate.n) if name in withheld else contrast.estimate),
            }
            for name, contrast in analysis.contrasts.items()
        },
        "cells": dict(cells),
        "notes": [*_readout_notes(registered, readout), *analysis.notes, *_item_notes(analysis, count)],
    }


def _readout_notes(registered: Registered, readout: str) -> list[str]:
    (primary,) = registered.readouts(None)
    return [] if readout == primary else [f"This readout is secondary: the registered primary one is {primary}."]


def _item_notes(analysis: Analysis, asked: int) -> list[str]:
    counts = {
        "items are unfinished and left out; rerun to resume": asked - len(analysis.items),
        "replies were cut at the token cap, and are kept": sum(item.truncated for item in analysis.items),
        "replies are empty, so nothing of theirs is stale": sum(not item.reply_ids for item in analysis.items),
    }
    return [f"{count} of {asked} {what}." for what, count in counts.items() if count]
