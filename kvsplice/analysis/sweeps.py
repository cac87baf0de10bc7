"""What share of the stale cache's effect each part of it carries."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

from kvsplice.analysis.checks import check_summary
from kvsplice.analysis.results import Band, SiteShares, SweepResult
from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.sweep import DIRECTIONS, Site, sweep_design
from kvsplice.stats.bootstrap import Values, mean
from kvsplice.stats.ratios import share
from kvsplice.store.manifest import SweepRecord
from kvsplice.store.run import Run

_MOST, _LEAST_MASS = 0.5, 0.5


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
    full_effect = mean(full, analysis.triads)
    masses = [analysis.field("mass", probe, cell) for cell in (OFF_CACHED, OFF_RECOMPUTED)]
    mass = min(float(np.nanmedian(of_cell)) for of_cell in masses) if full_effect.n else None
    warnings = []
    if full_effect.touches_zero:
        warnings.append("The full effect's interval touches 0, so there is nothing to localise.")
    if (mass or 0) < _LEAST_MASS:
        warnings.append("The model mostly does not answer in the format asked.")
    return SweepResult(
        name=name,
        probe=probe.name,
        model=run.manifest.model,
        n=full_effect.n,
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
        smallest_band={
            way: _smallest_band(analysis, effects, full)
            for way, effects in zip(DIRECTIONS, (carried, removed), strict=True)
        },
    )


def _smallest_band(analysis: Analysis, effects: dict[Site, Values], full: Values) -> Band | None:
    """Chosen on the even triads and tested on the odd ones, so that the choice cannot flatter its test."""
    even = analysis.triads % 2 == 0
    bands = [site for site in effects if site.family == "layers"]
    # Bands compete only with bands over the same heads.
    heads = None if any(site.heads is None for site in bands) else next((site.heads for site in bands), None)
    shares = {
        site: share(np.where(even, effects[site], np.nan), full, analysis.triads)
        for site in bands
        if site.heads == heads
    }
    most = [site for site, estimate in shares.items() if (estimate.value or 0) > _MOST]
    if not most:
        return None
    best = min(most, key=lambda site: (len(site.layers or ()), -(shares[site].value or 0)))
    held_out = share(np.where(even, np.nan, effects[best]), full, analysis.triads)
    return Band(name=best.name, chosen_on=shares[best], held_out=held_out, confirmed=(held_out.lo or 0) > _MOST)
