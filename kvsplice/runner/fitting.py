"""Fits the vector that steered cells add, on the items that are not used to test it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.cells import OFF_CACHED, OFF_RECOMPUTED
from kvsplice.beds.core.direction import BAND_CELLS, Direction, is_for_fitting
from kvsplice.beds.core.wordings import FIT
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.tokens import tokens_of
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import CacheRead
from kvsplice.runner.progress import answered_jobs
from kvsplice.store.run import Run


def fit_direction(
    run: Run, engine: Engine, chat: Chat, items: Sequence[Item], readout: str, *, shown: bool
) -> Direction:
    """In the band whose stale values move the judgement of fit most. Each item counts alike, however long its reply."""
    fitting = [item for item in items if is_for_fitting(item) and item.reply_ids]
    if not fitting:
        raise KvspliceError("No vector can be fitted, since every reply in the fitting half is empty.")
    analysis = Analysis(fitting, run.rows, readout)
    band = max(BAND_CELLS, key=lambda cell: analysis.gap(FIT, cell, OFF_RECOMPUTED).mean())
    layers = band.layers(engine.architecture.layers)

    def reads(item: Item) -> list[CacheRead]:
        states = (cell.state(tokens_of(item, chat), ()) for cell in (OFF_CACHED, OFF_RECOMPUTED))
        return [CacheRead(state, state.spans[0].indices, layers) for state in states]

    shifts = []
    for job in answered_jobs(engine, ((item, reads(item)) for item in fitting), "vector", len(fitting), shown=shown):
        for _, (stale, fresh) in job:
            pairs = zip(stale, fresh, strict=True)
            shifts.append([(ours.float() - theirs.float()).mean(1).cpu().numpy() for (_, ours), (_, theirs) in pairs])
    return Direction(layers, [np.mean(of_layer, axis=0).tolist() for of_layer in zip(*shifts, strict=True)])
