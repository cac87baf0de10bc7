"""Gets a model ready, and checks the splice on it."""

from __future__ import annotations

import os
from typing import Any

from kvsplice.api.arguments import checked
from kvsplice.api.model import Model
from kvsplice.interventions.errors import KvspliceError
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.runner.handle import BorrowedHandle, ModelHandle, ModelOptions


@checked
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

    Args:
        model: a hub id or a folder, to load here or to reach on an NDIF server. It may also be a transformers or
            nnsight model that is already loaded, which is used where it is and left as it was found. By default it is
            the largest of the usual models that this machine holds.
        tokenizer: the tokenizer of a model that is already loaded.
        revision: the hub branch, tag or commit.
        dtype: float32, bfloat16 or float16. By default it is bfloat16 where the hardware computes in it.
        device: cpu, cuda, cuda:N, mps, or balanced to shard over GPUs. By default it is a GPU if one is usable.
        layout: with "as-generated", a reply stands after the prompt that it was generated after. With "template", it
            stands as the chat template writes history.
        remote: whether the model runs on an NDIF server.
        host: that server's URL. By default it is NDIF_HOST, or else nnsight's setting.

    Returns:
        The model, once its splice checks have passed.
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
        handle = BorrowedHandle(model, tokenizer, layout)
    for row in read_tolerances().judge(handle.checks().measured, handle.dtype):
        if not row.passed:
            raise KvspliceError(f"A splice check fails: {row.label} is {row.observed:.3g}, not {row.limit}.")
    return Model(handle)
