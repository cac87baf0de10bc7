"""What share of the stale cache's effect each part of it carries."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.sweep import DIRECTIONS, Site, sweep_design
from kvsplice.stats.bootstrap import Values, mean
from kvsplice.stats.ratios import share
from kvsplice.store.checks import check_summary
from kvsplice.store.manifest import SweepRecord
from kvsplice.study.coverage import sweep_coverage
from kvsplice.study.maps import map_result
from kvsplice.study.results import Band, ChosenPart, SiteShares, SweepResult
from kvsplice.study.rows import Run

_MOST, _LEAST_MASS = 0.5, 0.5
_NAMED_READERS = 3


def sweep_results(run: Run) -> dict[str, SweepResult]:
    return {name: sweep_result(run, name, record) for name, record in run.manifest.sweeps.items()}


def sweep_result(run: Run, name: str, record: SweepRecord) -> SweepResult:
    """Each site's share of the full effect: how much it brings in, or how much its refresh takes away."""
    probe = record.read_probe
    items = run.finished_items(QUESTIONS.kind(record.replies), record.items, sweep_design(probe, ()))
    analysis = Analysis(items, run.rows, record.readout)
    full = analysis.gap(probe, OFF_CACHED, OFF_RECOMPUTED)
    carried = {site: analysis.gap(probe, site.cell(DIRECTIONS[0]), OFF_RECOMPUTED) for site in record.sites}
    removed = {site: analysis.gap(probe, OFF_CACHED, site.cell(DIRECTIONS[1])) for site in record.sites}
    effects = dict(zip(DIRECTIONS, (carried, removed), strict=True))
    full_effect = mean(full, analysis.triads)
    masses = [analysis.field("mass", probe, cell) for cell in (OFF_CACHED, OFF_RECOMPUTED)]
    mass = min(float(np.nanmedian(of_cell)) for of_cell in masses) if full_effect.n else None
    warnings = []
    if full_effect.widest().touches_zero:
        warnings.append("The full effect's interval touches 0, so there is nothing to localise.")
    if (mass or 0) < _LEAST_MASS:
        warnings.append("The model mostly does not answer in the format asked.")
    return SweepResult(
        name=name,
        probe=probe.name,
        model=run.manifest.model,
        n=full_effect.n,
        part=sweep_coverage(run, name, record).warning,
        checks=check_summary(run),
        warnings=warnings,
        full_effect=full_effect,
        mass=mass,
        sites=[
            SiteShares(
                name=site.name,
                **asdict(site),
                stale_into_fresh=share(carried[site], full, analysis.triads),
                fresh_into_stale=share(removed[site], full, analysis.triads),
            )
            for site in record.sites
        ],
        smallest_band={way: _smallest_band(analysis, gaps, full) for way, gaps in effects.items()},
        maps=[map_result(run, record, mapped) for mapped in record.maps],
        strongest_readers={way: _strongest_readers(analysis, gaps, full) for way, gaps in effects.items()},
    )


def _smallest_band(analysis: Analysis, effects: dict[Site, Values], full: Values) -> Band | None:
    bands = _candidates(analysis, {site: gap for site, gap in effects.items() if site.family == "layers"}, full)
    most = [site for site, band in bands.items() if (band.chosen_on.value or 0) > _MOST]
    if not most:
        return None
    best = bands[min(most, key=lambda site: (len(site.layers or ()), -(bands[site].chosen_on.value or 0)))]
    return Band(**dict(best), confirmed=(best.held_out.widest().lo or 0) > _MOST)


def _strongest_readers(analysis: Analysis, effects: dict[Site, Values], full: Values) -> list[ChosenPart]:
    readers = _candidates(analysis, {site: gap for site, gap in effects.items() if site.reader}, full)
    positive = [reader for reader in readers.values() if (reader.chosen_on.value or 0) > 0]
    return sorted(positive, key=lambda reader: -(reader.chosen_on.value or 0))[:_NAMED_READERS]


def _candidates(analysis: Analysis, effects: dict[Site, Values], full: Values) -> dict[Site, ChosenPart]:
    """Each site's share on either half of the triads. Sites compete only with sites over the same K/V heads."""
    even = analysis.triads % 2 == 0
    heads = None if any(site.heads is None for site in effects) else next((site.heads for site in effects), None)
    return {
        site: ChosenPart(
            name=site.name,
            chosen_on=share(np.where(even, gap, np.nan), full, analysis.triads),
            held_out=share(np.where(even, np.nan, gap), full, analysis.triads),
        )
        for site, gap in effects.items()
        if site.heads == heads
    }
