"""Getting a model whose splice is checked."""

from __future__ import annotations

from pathlib import Path

from kvsplice.api.model import Model
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.runner.model_handle import ModelHandle, ModelOptions


def load(
    model: str | Path | None = None,
    *,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    layout: str = "as-generated",
    remote: bool = False,
    host: str | None = None,
) -> Model:
    """Load a model by hub id or folder, or reach it on an NDIF server, and check the splice on it."""
    handle = ModelHandle(ModelOptions(str(model) if model else None, revision, dtype, device, layout, remote, host))
    for row in read_tolerances().judge(handle.checks().measured, handle.dtype):
        if not row.passed:
            raise KvspliceError(f"A splice check fails: {row.label} is {row.observed:.3g}, not {row.limit}.")
    return Model(handle)
