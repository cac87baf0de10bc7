"""torch's global settings as a job needs them, put back when it ends."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """float32 products are computed in float32, not in TF32 or bf16."""
    backends: Any = torch.backends
    by_backend = [(matmul, matmul.fp32_precision) for matmul in (backends.cuda.matmul, backends.mkldnn.matmul)]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch will not say, once a backend has been set apart from it.
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for matmul, precision in by_backend:
            matmul.fp32_precision = precision


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for every new shape, and a job's shapes change at every step."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
