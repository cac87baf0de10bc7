"""Half-precision products on a CPU that has no instructions for them.

torch's own fallback is about seven times slower than float32. Widening the operands, multiplying in
float32 and rounding once is the arithmetic that bf16 hardware does, at nearly float32's speed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# So many widened rows of a weight stay in the processor's cache, and no wide copy is ever kept.
_WEIGHT_ROWS = 256
# Below this many tokens, the default kernel spends most of its time repacking the weight.
_FEW_TOKENS = 48


def has_native(dtype: str) -> bool:
    return dtype == "float32" or (dtype == "bfloat16" and torch.cpu._is_avx512_bf16_supported())


class WidenedProducts(TorchFunctionMode):
    """While active, linear layers and attention multiply in float32, and round to their inputs' dtype."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _WIDENED.get(func, func)(*args, **(kwargs or {}))


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`input` [..., in] times `weight` [out, in], plus `bias` [out]."""
    tokens = input.reshape(-1, input.shape[-1])
    if len(tokens) < 2:
        return functional.linear(input, weight, bias)
    tokens = tokens.float()
    few = len(tokens) < _FEW_TOKENS and torch.backends.mkldnn.is_available()
    product = _onednn_linear if few else functional.linear
    output = input.new_empty(len(tokens), len(weight))
    for start in range(0, len(weight), _WEIGHT_ROWS):
        rows = slice(start, start + _WEIGHT_ROWS)
        output[:, rows] = product(tokens, weight[rows].float(), None if bias is None else bias[rows].float())
    return output.view(*input.shape[:-1], len(weight))


def _onednn_linear(tokens: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """The one use of a private torch operator."""
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(tokens, weight, bias, "none", [], "")
    return output


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor | None = None, **options: Any
) -> torch.Tensor:
    mask = attn_mask.float() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    widened = functional.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, **options)
    return widened.to(query.dtype)


_WIDENED: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _attention,
}
