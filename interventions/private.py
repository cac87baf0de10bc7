"""Every use of a private part of torch, transformers or nnsight.

pyproject.toml bounds transformers and nnsight to the tested versions. torch has no upper bound, so a private operator
of its is used only where it is found.

One reliance cannot stand here, since it is shipped to servers: `splice.py` keeps nnsight from rebuilding
a mask by passing an idle tensor.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from nnsight.intervention.source import STATE

NNSIGHT_STATE: str = STATE
"""The attribute that nnsight installs on every module that it wraps."""
DELTA_SCAN, DELTA_STEP = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
"""The functions that a gated delta layer calls, for several tokens and for one, in the file that defines it."""
_TYPICAL_TOKENS = 64
HookTable = dict[int, Callable[..., Any]]


def cpu_has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return bool(torch.cpu._is_avx512_bf16_supported())


def has_onednn_linear() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def can_pack_weights() -> bool:
    return has_onednn_linear() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def onednn_packed(weight: torch.Tensor) -> torch.Tensor:
    """`weight` [out, in] in the layout that `onednn_linear` multiplies by. Only where `can_pack_weights`."""
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)
    return packed


def onednn_linear(tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Only where `has_onednn_linear`."""
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(tokens, weight, bias, "none", [], "")
    return output


def hook_tables(module: torch.nn.Module) -> list[HookTable]:
    """The module's own tables of forward hooks. Changing one changes the module."""
    return [module._forward_pre_hooks, module._forward_hooks]


def global_hook_tables() -> list[HookTable]:
    return [torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks]


def forward_methods(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """The module's class, and each function that calling it may run, also beneath accelerate's and nnsight's."""
    found = [type(module), type(module).forward, vars(module).get("forward"), vars(module).get("_old_forward")]
    if state := vars(module).get(NNSIGHT_STATE):
        found += [state.original, inspect.getclosurevars(state.original).nonlocals.get("forward")]
    return [method for method in found if method is not None]


def replaced_by_a_kernel(function: Any) -> tuple[str, Callable[..., Any]] | None:
    """If a modelling file's `function` runs another package's kernel: that package, and transformers' own function."""
    if isinstance(function, torch.nn.Module):
        # The `kernels` package turns such a function into a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    if not (inspect.isfunction(function) and "torch_function" in function.__code__.co_freevars):
        return None
    closure = inspect.getclosurevars(function).nonlocals
    kernel, plain = closure["implementation"], closure["torch_function"]
    return None if kernel is plain else (kernel.__module__.partition(".")[0], plain)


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
