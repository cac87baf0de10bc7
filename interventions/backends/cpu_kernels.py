"""Faster products on a CPU, put in place of torch's own for the length of a job.

Without instructions for half precision, torch's fallback is about seven times slower than float32. Widening the
operands, multiplying in float32 and rounding once is the arithmetic that bf16 hardware does, at nearly float32's speed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from kvsplice.interventions.backends.visible_attention import VisibleAttention
from kvsplice.interventions.private import cpu_has_bf16, has_onednn_linear, onednn_linear
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# So many widened rows of a weight stay in the processor's cache, and no wide copy is ever kept.
_WEIGHT_ROWS = 256
# Below this many tokens, the default kernel spends most of its time repacking the weight.
_FEW_TOKENS = 48
# Below this many, it is faster to multiply the weight by the tokens than the tokens by the weight.
_VERY_FEW_TOKENS = 12
# A smaller weight is multiplied in less time than oneDNN takes to prepare for a new shape.
_LARGE_WEIGHT = 2**16


def processor_name() -> str:
    """Empty under a release of torch that does not tell."""
    return str(torch.cpu.get_capabilities().get("cpu_name", "")) if hasattr(torch.cpu, "get_capabilities") else ""


@cache
def _onednn_pays() -> bool:
    """torch multiplies float32 with MKL, which is as fast as oneDNN on Intel's CPUs and half as fast on AMD's."""
    return torch.backends.mkl.is_available() and has_onednn_linear() and "AMD" in processor_name()


def has_native(dtype: str) -> bool:
    return dtype == "float32" or (dtype == "bfloat16" and cpu_has_bf16())


class _Replacing(TorchFunctionMode):
    """While active, calls of each key of `kernels` go to its value."""

    def __init__(self, kernels: dict[Callable[..., Any], Callable[..., Any]]) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._kernels.get(func, func)(*args, **(kwargs or {}))


class WidenedProducts(_Replacing):
    """Linear layers and attention multiply in float32, and round to their inputs' dtype."""

    def __init__(self) -> None:
        attention = VisibleAttention(widened=True)
        super().__init__({functional.linear: _widened_linear, functional.scaled_dot_product_attention: attention})


class NativeProducts(_Replacing):
    """Linear layers and attention multiply in their inputs' dtype."""

    def __init__(self) -> None:
        linear = _native_linear if _onednn_pays() else functional.linear
        attention = VisibleAttention(widened=False)
        super().__init__({functional.linear: linear, functional.scaled_dot_product_attention: attention})


def products_for(dtype: str) -> TorchFunctionMode:
    return NativeProducts() if has_native(dtype) else WidenedProducts()


def describe_products(dtype: str) -> str:
    """What `products_for` puts in place, for a run's manifest."""
    linear = "oneDNN in float32" if dtype == "float32" and _onednn_pays() else "default"
    return f"{linear if has_native(dtype) else 'widened to float32'}, attention over visible columns"


def _native_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`input` [..., in] times `weight` [out, in], plus `bias` [out]."""
    # A subclass, such as a quantised weight, has its own kernel.
    ordinary = type(weight) in (torch.Tensor, torch.nn.Parameter) and input.dtype == weight.dtype == torch.float32
    if not ordinary or weight.dim() != 2 or weight.numel() < _LARGE_WEIGHT or torch.is_autocast_enabled("cpu"):
        return functional.linear(input, weight, bias)
    tokens = input.reshape(-1, input.shape[-1])
    product = onednn_linear if len(tokens) else functional.linear
    return product(tokens, weight, bias).view(*input.shape[:-1], len(weight))


def _widened_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    tokens = input.reshape(-1, input.shape[-1])
    if len(tokens) < 2:
        return functional.linear(input, weight, bias)
    tokens = tokens.float()
    product = _float32_linear if len(tokens) < _FEW_TOKENS else functional.linear
    output = input.new_empty(len(tokens), len(weight))
    for start in range(0, len(weight), _WEIGHT_ROWS):
        rows = slice(start, start + _WEIGHT_ROWS)
        output[:, rows] = product(tokens, weight[rows].float(), None if bias is None else bias[rows].float())
    return output.view(*input.shape[:-1], len(weight))


def _float32_linear(tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """`tokens` [count, in], all in float32."""
    if len(tokens) < _VERY_FEW_TOKENS:
        product = (weight @ tokens.T).T
        return product if bias is None else product + bias
    if not has_onednn_linear():
        return functional.linear(tokens, weight, bias)
    return onednn_linear(tokens, weight, bias)
