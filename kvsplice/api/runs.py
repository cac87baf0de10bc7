"""Running beds, and reading run folders, from Python."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsplice.api.model import Model
from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.items.pool_reader import choose_pool
from kvsplice.beds.items.source import Sampling
from kvsplice.interventions.errors import KvspliceError
from kvsplice.store.run import Run
from kvsplice.tasks.beds import Experiment
from kvsplice.views.export import measurements_frame

if TYPE_CHECKING:
    import pandas as pd


def run_bed(
    bed: str | Path,
    model: Model,
    *,
    items: int | None = None,
    readout: str | None = None,
    replies: str = "natural",
    seed: int = 0,
    item_set: int = 1,
    pool: str | Path | None = None,
    encoding: str = "utf-8",
    system: str | None = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run or resume a bed, given by name or as a TOML file. Returns what `bed --json` prints."""
    if not isinstance(model, Model):
        raise KvspliceError("run_bed takes a model from kvsplice.load(), not a name.")
    if readout not in (None, "letters", "words", "both"):
        raise KvspliceError(f"Unknown readout {readout!r}: use letters, words or both.")
    questions = choose_pool(Path(pool).expanduser() if pool else None, encoding, system)
    for remark in questions.remarks:
        warnings.warn(remark, stacklevel=2)
    sampling = Sampling(questions, items, seed, item_set, replies)
    experiment = Experiment(model._handle, sampling, Path(out).expanduser() if out else None)
    experiment.add_bed(find_bed(bed), readout)
    return experiment.run(shown=progress).beds[0].model_dump(mode="json")


def load_run(run: str | Path) -> pd.DataFrame:
    """A run folder's measurements: one row per item, cell, probe and order."""
    frame = measurements_frame(Run.read(Path(run).expanduser()))
    if apart := [name for column in ("cell", "probe") for name in frame[column].unique() if name != given_name(name)]:
        warnings.warn(
            f"A name has several meanings in this run, so these keep a suffix: {', '.join(apart)}.", stacklevel=2
        )
    return frame
