"""Runs jobs on a model that the user owns, and hands it back unchanged after each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import nnsight
import torch
from kvsplice.interventions.backends.devices import SHARDED, free_bytes, spare_bytes
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import DTYPE_BYTES
from nnsight.intervention.source import STATE

# The mode, and what nnsight installs on every module that it wraps.
_TOUCHED = ("training", "forward", STATE)


class BorrowedBackend(LocalBackend):
    """`attention` is the implementation that jobs need, whichever the model was loaded with."""

    def __init__(self, module: Any, attention: str) -> None:
        dtype, device = str(module.dtype).removeprefix("torch."), _device_of(module)
        if dtype not in DTYPE_BYTES:
            raise KvspliceError(f"The model computes in {dtype}: use {', '.join(DTYPE_BYTES)}.")
        super().__init__(module, dtype, device, spare_bytes(device, free_bytes(device), weights=0))
        self._attention = attention

    @contextmanager
    def _ready_model(self) -> Iterator[Any]:
        # Not in inference mode: a tensor that the model kept from it could not be trained with.
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for part in self.module.modules():
                stack.callback(_restore, part, {name: vars(part)[name] for name in _TOUCHED if name in vars(part)})
            # Every layer reads its implementation from this config when it runs.
            config = self.module.config.get_text_config()
            stack.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
            config._attn_implementation_internal = self._attention
            yield nnsight.NNsight(self.module.eval())


def _restore(part: Any, attributes: dict[str, Any]) -> None:
    for name in _TOUCHED:
        vars(part).pop(name, None)
    vars(part).update(attributes)


def _device_of(module: Any) -> str:
    accelerators = {parameter.device for parameter in module.parameters()} - {torch.device("cpu")}
    if len(accelerators) > 1:
        return SHARDED
    device = next(iter(accelerators), torch.device("cpu"))
    return str(device) if device.type == "cuda" else str(device.type)
