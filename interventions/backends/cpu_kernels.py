"""Faster products on a CPU, put in place of torch's own for the length of a job.

Without instructions for half precision, torch's fallback is about seven times slower than float32. Widening the
operands, multiplying in float32 and rounding once is the arithmetic that bf16 hardware does, at nearly float32's speed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from threading import get_ident
from typing import Any

import torch
from kvsplice.interventions.backends.packed_weights import LARGE_WEIGHT, PackedWeights
from kvsplice.interventions.backends.visible_attention import VisibleAttention
from kvsplice.interventions.private import cpu_has_bf16, has_onednn_linear, onednn_linear
from torch.nn import functional

# So many widened rows of a weight stay in the processor's cache, and no wide copy is ever kept.
_WEIGHT_ROWS = 256
# Below this many tokens, the default kernel spends most of its time repacking the weight.
_FEW_TOKENS = 48
# Below this many, it is faster to multiply the weight by the tokens than the tokens by the weight.
_VERY_FEW_TOKENS = 12
_torch_linear = functional.linear


def processor_name() -> str:
    """Empty under a release of torch that does not tell."""
    return str(torch.cpu.get_capabilities().get("cpu_name", "")) if hasattr(torch.cpu, "get_capabilities") else ""


@cache
def _onednn_pays() -> bool:
    """torch multiplies float32 with MKL, which is as fast as oneDNN on Intel's CPUs and half as fast on AMD's."""
    return torch.backends.mkl.is_available() and has_onednn_linear() and "AMD" in processor_name()


def has_native(dtype: str) -> bool:
    return dtype == "float32" or (dtype == "bfloat16" and cpu_has_bf16())


class Products:
    """While active, this thread's linear layers and attention go to the given functions.

    torch's own two are replaced in `torch.nn.functional`. A `TorchFunctionMode` would slow every other operator too.
    """

    def __init__(self, linear: Callable[..., torch.Tensor], *, widened: bool) -> None:
        self._linear, self._widened = linear, widened

    def __enter__(self) -> None:
        self._usual = {name: getattr(functional, name) for name in ("linear", "scaled_dot_product_attention")}
        attention = VisibleAttention(self._usual["scaled_dot_product_attention"], widened=self._widened)
        replacements: list[Callable[..., Any]] = [self._linear, attention]
        for (name, usual), ours in zip(self._usual.items(), replacements, strict=True):
            setattr(functional, name, _in_this_thread(ours, usual))

    def __exit__(self, *_: object) -> None:
        for name, usual in self._usual.items():
            setattr(functional, name, usual)


def _in_this_thread(ours: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    thread = get_ident()
    return lambda *args, **kwargs: (ours if get_ident() == thread else usual)(*args, **kwargs)


class WidenedProducts(Products):
    """Linear layers and attention multiply in float32, and round to their inputs' dtype."""

    def __init__(self) -> None:
        super().__init__(_widened_linear, widened=True)


class NativeProducts(Products):
    """Linear layers and attention multiply in their inputs' dtype, by the `packed` copy of a weight that has one."""

    def __init__(self, packed: PackedWeights | None = None) -> None:
        super().__init__(partial(_native_linear, packed or {}), widened=False)


def products_for(dtype: str, packed: PackedWeights | None = None) -> Products:
    return NativeProducts(packed) if has_native(dtype) else WidenedProducts()


def uses_onednn(dtype: str) -> bool:
    """Whether oneDNN multiplies weights of this dtype as they are, as torch itself has it do in bfloat16."""
    return _onednn_pays() if dtype == "float32" else has_native(dtype)


def describe_products(dtype: str) -> str:
    """What `products_for` puts in place, for a run's manifest."""
    linear = "oneDNN in float32" if dtype == "float32" and _onednn_pays() else "default"
    return f"{linear if has_native(dtype) else 'widened to float32'}, attention over visible columns"


def _native_linear(
    packed: PackedWeights, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`input` [..., in] times `weight` [out, in], plus `bias` [out]."""
    if input.dtype != weight.dtype or input.dim() < 2 or not input.numel() or torch.is_autocast_enabled("cpu"):
        return _torch_linear(input, weight, bias)
    if id(weight) in packed:
        return onednn_linear(input, packed[id(weight)], bias)
    # A subclass, such as a quantised weight, has its own kernel.
    is_ordinary = type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.dim() == 2
    if is_ordinary and weight.dtype == torch.float32 and weight.numel() >= LARGE_WEIGHT and _onednn_pays():
        return onednn_linear(input, weight, bias)
    return _torch_linear(input, weight, bias)


def _widened_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    tokens = input.reshape(-1, input.shape[-1])
    if len(tokens) < 2:
        return _torch_linear(input, weight, bias)
    tokens = tokens.float()
    product = _float32_linear if len(tokens) < _FEW_TOKENS else _torch_linear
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
        return _torch_linear(tokens, weight, bias)
    return onednn_linear(tokens, weight, bias)
