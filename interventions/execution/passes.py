"""The nnsight trace of one forward pass, and the caches that passes are given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.masks import attention_masks

if TYPE_CHECKING:
    from collections.abc import Callable

    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import Job, Mixer, Report


def traced(model: Any, inputs: dict[str, Any], during: Callable[[], None] | None = None) -> Any:
    """One forward pass, with `inputs` as its arguments. `during` may intervene in it."""
    captured = []
    # A server's nnsight rejects a dict as `attention_mask`, so that travels under another name.
    renamed = isinstance(inputs.get("attention_mask"), dict)
    if renamed:
        inputs = {"masks" if name == "attention_mask" else name: value for name, value in inputs.items()}
    # nnsight rebuilds the mask unless it meets a tensor argument that it does not know. The model ignores this one.
    with model.trace(**inputs, use_cache=True, already_batched=torch.ones(1)):
        if renamed:
            args, kwargs = model.inputs
            kwargs["attention_mask"] = kwargs.pop("masks")
            model.inputs = args, kwargs
        if during:
            during()
        captured.append(model.output)
    return captured.pop()


def start(model: Any, job: Job, report: Report | None) -> Execution:
    """Learn the cache's class, argument name, shapes, dtype and devices from a one-token pass."""
    zero = torch.zeros(1, 1, dtype=torch.long)
    mixers, inputs = find_mixers(model, job["mixers"]), {}

    def sample_inputs() -> None:
        for layer, mixer in mixers.items():
            inputs[layer] = mixer["norm"].output

    output = traced(model, {"input_ids": zero, "position_ids": zero}, sample_inputs)
    cache_name = "cache" if "cache" in output else "past_key_values"
    cache = output[cache_name]
    # A layer that reads another's K/V keeps none.
    samples = {index: (layer.keys, layer.values) for index, layer in with_kv(cache).items()}
    shapes = [(keys.shape[1], keys.shape[3], values.shape[3]) for keys, values in samples.values()]
    if job["cache_shapes"] and job["cache_shapes"] != shapes:
        raise ValueError(
            "this model's cache is not laid out as its config says, so keys cannot be moved or spliced apart. "
            "It may be split by head over GPUs, or run by another release of transformers"
        )
    first, slots, plain = samples[min(samples)][1], job["slots"] + 1, type(cache)().layer_class_to_replicate
    states = {layer: states_in(cache.layers[layer]) for layer in mixers}
    classes = [plain if i in samples and i not in mixers else type(layer) for i, layer in enumerate(cache.layers)]
    devices = [x.device for x in (*inputs.values(), *(keys for keys, _ in samples.values()))]
    run: Execution = {
        "model": model,
        "job": job,
        "report": report,
        "bank": {layer: [x.new_zeros(x.shape[1], slots, x.shape[3]) for x in pair] for layer, pair in samples.items()},
        "inputs": {layer: x.new_zeros(1, slots, x.shape[2]) for layer, x in inputs.items()},
        "mixers": mixers,
        "snapshots": {
            layer: {name: x.new_zeros(job["snapshots"] + 1, *x.shape[1:]) for name, x in own.items()}
            for layer, own in states.items()
        },
        "layer_classes": classes if mixers else [],
        "cache_name": cache_name,
        "cache_class": type(cache),
        "dtype": first.dtype,
        "device": devices[0],
        "sharded": len(set(devices)) > 1,
        "shares_memory": False,
        "distributions": {},
        "attentions": [],
        "output": {
            "dtype": str(first.dtype).removeprefix("torch."),
            "cache_name": cache_name,
            "finite": True,
            "traces": 0,
            "scores": [0.0] * job["scores"],
            "top_tokens": {},
            "generations": [{"ids": [], "truncated": False, "log_probs": []} for _ in range(job["generations"])],
            "divergences": [],
            "distances": [],
            "tensors": [None] * job["tensors"],
        },
    }
    if mixers and run["sharded"]:
        own = gather_cache(run, zero[:, :0])
        if traced(model, {"input_ids": zero, "position_ids": zero, cache_name: own})[cache_name] is not own:
            raise ValueError("a sandbox cannot reach the recurrent layers of a hybrid that is spread over several GPUs")
    return run


def find_mixers(model: Any, mixers: dict[int, Mixer]) -> dict[int, dict[str, Any]]:
    """The modules that `mixers` name, wherever this model keeps its decoder."""
    if not mixers:
        return {}
    modules, first = dict(model.named_modules()), mixers[min(mixers)]["path"]
    decoder = next(path.removesuffix(first) for path in modules if path.endswith("." + first))
    return {
        layer: {role: modules[f"{decoder}{path}"] for role, path in mixers[layer].items() if path}
        for layer in sorted(mixers)
    }


def with_kv(cache: Any) -> dict[int, Any]:
    """A cache's layers that hold keys and values, by index."""
    return {index: layer for index, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None}


def states_in(layer: Any) -> dict[tuple[str, int], torch.Tensor]:
    """The recurrent states that a cache's layer holds."""
    kinds = {kind: getattr(layer, f"{kind}_states") for kind in ("conv", "recurrent")}
    return {(kind, index): x for kind, states in kinds.items() for index, x in states.items() if x is not None}


def restore(layer: Any, states: dict[tuple[str, int], torch.Tensor], length: int) -> None:
    """Give an empty layer of a cache the recurrent `states` that follow `length` tokens."""
    for (kind, index), state in states.items():
        getattr(layer, f"update_{kind}_state")(state, index)
    # Some releases of transformers count the tokens there, and `generate` reads that.
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def snapshots_of(run: Execution, layer: int, snapshots: list[int]) -> dict[tuple[str, int], torch.Tensor]:
    return {name: bank[snapshots] for name, bank in run["snapshots"][layer].items()}


def gather_cache(run: Execution, slots: torch.Tensor, snapshots: list[int] | None = None) -> Any:
    """A new cache holding the bank's `slots` [rows, past], and each row's snapshot. A pass on it cannot alter the bank.

    It is built without a config, so that no layer crops to a sliding window: masks do that.
    """
    cache = run["cache_class"]()
    cache.layers.extend(kind() for kind in run["layer_classes"])
    for layer, (keys, values) in run["bank"].items() if slots.numel() else ():
        cache.update(keys[:, slots].transpose(0, 1), values[:, slots].transpose(0, 1), layer)
    for layer in run["mixers"] if snapshots else ():
        restore(cache.layers[layer], snapshots_of(run, layer, snapshots or []), slots.shape[1])
    return cache


def banks_of(run: Execution, layer: int) -> list[torch.Tensor]:
    """What is kept of each token in a layer: keys and values, or a recurrent layer's input, or both."""
    return [*run["bank"].get(layer, ()), *([run["inputs"][layer]] if layer in run["inputs"] else ())]


def forward(
    run: Execution, inputs: dict[str, Any], cache: Any, distance: torch.Tensor, during: Callable[[], None] | None = None
) -> tuple[torch.Tensor, Any]:
    """Logits [rows, kept, vocab] and the grown cache. `distance` is as for `attention_masks`.

    `logits_to_keep` must not be a tensor: nnsight would put it on the first GPU, and the last one indexes with it.
    """
    mask = attention_masks(distance, run["job"]["masking"], run["dtype"])
    inputs = {**inputs, "attention_mask": mask, run["cache_name"]: cache}
    if run["sharded"] and not run["shares_memory"]:
        inputs["cache_tensors"] = movable(cache)
    output = traced(run["model"], inputs, during)
    run["output"]["traces"] += 1
    run["attentions"] = [weights for weights in output.get("attentions") or () if weights is not None]
    run["shares_memory"] = output[run["cache_name"]] is cache
    return output["logits"], output[run["cache_name"]]


def movable(cache: Any) -> torch.nn.ParameterList:
    """The cache's own tensors, in a form that follows a pass from GPU to GPU.

    A sandbox delivers every tensor to the first GPU. accelerate then moves each layer's arguments to
    that layer's GPU, but not a cache. It does move a module, whose parameters move in place.
    """
    tensors = []
    for layer in with_kv(cache).values():
        layer.keys, layer.values = (torch.nn.Parameter(x, requires_grad=False) for x in (layer.keys, layer.values))
        tensors += [layer.keys, layer.values]
    return torch.nn.ParameterList(tensors)
