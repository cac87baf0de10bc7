"""Faster gated delta layers on a CPU, as in Qwen3.5 and Qwen3-Next, for the length of a job.

transformers' own scan pads every row to 64 tokens, and its decoding step makes five copies of the state.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from kvsplice.interventions.private import DELTA_SCAN, DELTA_STEP

# Other families have functions of the same names, whose rule may differ.
_TESTED = ("modeling_qwen3_5", "modeling_qwen3_5_moe", "modeling_qwen3_next")
_LONGEST_CHUNK = 64
# So many rows' states stay in the processor's cache while a step goes over them four times.
_ROWS_TOGETHER = 4
_Outputs = tuple[torch.Tensor, torch.Tensor | None]


def defining_delta_rule(module: torch.nn.Module) -> list[Any]:
    """The Python modules from which the model's layers take the rule."""
    names = {type(part).__module__ for part in module.modules()}
    homes = [sys.modules[name] for name in names if name.rpartition(".")[2] in _TESTED]
    return [home for home in homes if DELTA_SCAN in vars(home) and DELTA_STEP in vars(home)]


@contextmanager
def faster_delta_rule(homes: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for home in homes:
            for name, faster in ((DELTA_SCAN, _unpadded_scan), (DELTA_STEP, _step_in_place)):
                usual = getattr(home, name)
                stack.callback(setattr, home, name, usual)
                setattr(home, name, partial(faster, usual))
        yield


def _unpadded_scan(usual: Callable[..., _Outputs], query: torch.Tensor, *rest: Any, **options: Any) -> _Outputs:
    """`query` is [rows, tokens, heads, width]. The result does not depend on the size of a chunk."""
    tokens = max(1, query.shape[1])
    return usual(query, *rest, **{**options, "chunk_size": math.ceil(tokens / math.ceil(tokens / _LONGEST_CHUNK))})


def _step_in_place(
    usual: Callable[..., _Outputs], query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
) -> _Outputs:
    """One token a row. It overwrites the state [rows, heads, key width, value width], as the cache would next."""
    state = options.get("initial_state")
    ordinary = options.get("use_qk_l2norm_in_kernel") and options.get("output_final_state") and query.shape[1] == 1
    if not (ordinary and state is not None and torch.is_inference_mode_enabled()):
        return usual(query, key, value, **options)
    # Each is now [rows, heads, 1, width].
    queries, keys = (_unit(x).repeat_interleave(value.shape[2] // key.shape[2], dim=1) for x in (query, key))
    values, state = value.transpose(1, 2).float(), state.float()
    decay, rate = (x.transpose(1, 2)[..., None] for x in (options["g"].float().exp(), options["beta"].float()))
    read = torch.empty_like(values)
    for start in range(0, len(state), _ROWS_TOGETHER):
        rows = slice(start, start + _ROWS_TOGETHER)
        memory = state[rows].mul_(decay[rows])
        correction = (values[rows] - keys[rows] @ memory) * rate[rows]
        memory.addcmul_(keys[rows].mT, correction)
        read[rows] = queries[rows] @ memory
    return (read / math.sqrt(query.shape[-1])).transpose(1, 2).contiguous().to(query.dtype), state


def _unit(vectors: torch.Tensor) -> torch.Tensor:
    vectors = vectors.transpose(1, 2).float()
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)
