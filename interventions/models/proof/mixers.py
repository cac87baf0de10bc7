"""Finds a hybrid's recurrent modules, and what they need of memory."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.execution.caches import recurrent_states_of
from kvsplice.interventions.job import Mixer
from kvsplice.interventions.models.architecture import RecurrentBytes
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

_LONG_TEXT = 1024
# About how many tensors of its largest size a scan holds at once.
_LIVE_TENSORS = 8


def recurrent_layers(cache: Any) -> list[int]:
    return [
        index
        for index, layer in enumerate(cache.layers)
        if hasattr(layer, "conv_states") and recurrent_states_of(layer)
    ]


def locate_mixers(model: Any, layers: list[int]) -> dict[int, Mixer]:
    """A mixer knows its layer's index and has a convolution. One pass shows which module's output it is given."""
    modules = dict(model.get_decoder().named_modules())
    outputs: dict[str, Any] = {}
    inputs: dict[str, Any] = {}

    def watching(path: str) -> Any:
        def record(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            inputs[path] = next(iter((*args, *kwargs.values())), None)
            outputs[path] = output

        return modules[path].register_forward_hook(record, with_kwargs=True)

    with ExitStack() as hooks:
        for path in modules:
            hooks.enter_context(watching(path))
        model(input_ids=torch.tensor([[1, 2]]), use_cache=False)

    mixers: dict[int, Mixer] = {}
    for layer in layers:
        of_layer = [path for path, module in modules.items() if getattr(module, "layer_idx", None) == layer]
        found = [path for path in of_layer if _has_convolution(modules[path])]
        norms = [path for path, output in outputs.items() if found and output is inputs[found[0]]]
        if len(found) != 1 or not norms:
            raise KvspliceError(f"layer {layer} keeps a recurrent state, in a module that the engine cannot find")
        beside = (path for path in of_layer if path != found[0] and _parent(path) == _parent(found[0]))
        mixers[layer] = {"path": found[0], "norm": norms[-1], "beside": next(beside, None)}
    return mixers


def recurrent_bytes(skeleton: Any, mixers: dict[int, Mixer]) -> RecurrentBytes:
    """From running the first mixer of a model without weights, in float32."""
    text, layer = skeleton.config.get_text_config(), min(mixers)
    mixer, work = skeleton.get_decoder().get_submodule(mixers[layer]["path"]), []
    for length in (2, _LONG_TEXT):
        cache = DynamicCache(config=text)
        with torch.no_grad(), _Largest() as largest:
            mixer(torch.empty(1, length, text.hidden_size, device="meta"), cache)
        work.append(_LIVE_TENSORS * largest.bytes)
    state = sum(state.nbytes for state in recurrent_states_of(cache.layers[layer]).values())
    least_work, long_work = work
    return RecurrentBytes(len(mixers) * state, least_work, long_work // _LONG_TEXT)


class _Largest(TorchFunctionMode):
    """The size of the largest tensor that is made."""

    bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not isinstance(result, torch.nn.Parameter):
            self.bytes = max(self.bytes, result.nbytes)
        return result


def _has_convolution(module: torch.nn.Module) -> bool:
    return any(isinstance(part, torch.nn.Conv1d) for part in module.children())


def _parent(path: str) -> str:
    return path.rpartition(".")[0]
