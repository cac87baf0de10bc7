"""Getting a model whose splice is checked."""

from __future__ import annotations

import os
from typing import Any

from kvsplice.api.model import Model
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.runner.model_handle import ModelHandle, ModelOptions


def load(
    model: Any = None,
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    layout: str = "as-generated",
    remote: bool = False,
    host: str | None = None,
) -> Model:
    """Get a model ready, and check the splice on it.

    `model` is a hub id or a folder, to load here or to reach on an NDIF server. It may also be a transformers or
    nnsight model that is already loaded, with its `tokenizer`: that is used where it is, and left as it was found.
    """
    if model is None or isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise KvspliceError("tokenizer= is for a model that is already loaded. A named model brings its own.")
        name = os.fspath(model) if model else None
        handle = ModelHandle(ModelOptions(name, revision, dtype, device, layout, remote, host))
    else:
        if revision or dtype or device or remote or host:
            raise KvspliceError(
                "A loaded model is used as it is: revision, dtype, device, remote and host need a name."
            )
        from kvsplice.runner.borrowed_handle import BorrowedHandle

        handle = BorrowedHandle(model, tokenizer, layout)
    for row in read_tolerances().judge(handle.checks().measured, handle.dtype):
        if not row.passed:
            raise KvspliceError(f"A splice check fails: {row.label} is {row.observed:.3g}, not {row.limit}.")
    return Model(handle)
