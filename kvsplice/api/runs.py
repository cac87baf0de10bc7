"""Running beds, and reading run folders, from Python."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from kvsplice.api.model import Model
from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.items.pool import built_in_pool, read_pool
from kvsplice.interventions.errors import KvspliceError
from kvsplice.render.export import measurements_frame
from kvsplice.runner.experiment import Experiment, Sampling
from kvsplice.store.run import Run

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
    out: str | Path | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Run or resume a bed, given by name or as a TOML file. Returns what `bed --json` prints."""
    if not isinstance(model, Model):
        raise KvspliceError("run_bed takes a model from kvsplice.load(), not a name.")
    if readout not in (None, "letters", "words", "both"):
        raise KvspliceError(f"Unknown readout {readout!r}: use letters, words or both.")
    sampling = Sampling(read_pool(Path(pool)) if pool else built_in_pool(), items, seed, item_set, replies)
    experiment = Experiment(model._handle, sampling, Path(out) if out else None)
    experiment.add_bed(find_bed(bed), readout)
    return dict(to_jsonable_python(experiment.run(shown=progress)[0]))


def load_run(run: str | Path) -> pd.DataFrame:
    """A run folder's measurements: one row per item, cell, probe and order."""
    return measurements_frame(Run.read(Path(run)))
