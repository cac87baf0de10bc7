"""Every use of a private part of torch, transformers or nnsight. pyproject.toml bounds them to the tested versions.

One reliance cannot stand here, since it is shipped to servers: `execution/passes.py` keeps nnsight from rebuilding
a mask by passing an idle tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from nnsight.intervention.source import STATE

NNSIGHT_STATE: str = STATE
"""The attribute that nnsight installs on every module that it wraps."""
DELTA_SCAN, DELTA_STEP = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
"""The functions that a gated delta layer calls, for several tokens and for one, in the file that defines it."""


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def onednn_linear(tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(tokens, weight, bias, "none", [], "")
    return output


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def attention_of(config: Any) -> str:
    """A transformers config's `attn_implementation`."""
    return str(config._attn_implementation)


@contextmanager
def attending_by(module: Any, implementation: str) -> Iterator[None]:
    """Switch a transformers model's attention for a while. Every layer reads it from the config when it runs."""
    config = module.config.get_text_config()
    usual, config._attn_implementation_internal = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation_internal = usual


def uncompiled(module: Any) -> Any:
    """What torch.compile has wrapped, if it has."""
    return getattr(module, "_orig_mod", module)


def has_edits(envoy: Any) -> bool:
    return bool(envoy._edits)


def module_of(envoy: Any) -> Any:
    return envoy._module


def post_request(client: Any, request: Any, payload: bytes) -> Any:
    """Submit a job through nnsight's remote backend, without its waiting and printing."""
    return client._post(request, payload)
