"""The nnsight trace of one forward pass, and the caches that passes are given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.masks import attention_masks

if TYPE_CHECKING:
    from kvsplice.interventions.execution.state import Execution
    from kvsplice.interventions.job import Job, Report


def traced(model: Any, inputs: dict[str, Any]) -> Any:
    """One forward pass, with `inputs` as its arguments."""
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
        captured.append(model.output)
    return captured.pop()


def start(model: Any, job: Job, report: Report | None) -> Execution:
    """Learn the cache's class, argument name, shapes, dtype and devices from a one-token pass."""
    zero = torch.zeros(1, 1, dtype=torch.long)
    output = traced(model, {"input_ids": zero, "position_ids": zero})
    cache_name = "cache" if "cache" in output else "past_key_values"
    cache = output[cache_name]
    # A layer that reads another's K/V keeps none.
    samples = [(layer.keys, layer.values) for layer in cache.layers if getattr(layer, "keys", None) is not None]
    shapes = [(keys.shape[1], keys.shape[3], values.shape[3]) for keys, values in samples]
    if job["cache_shapes"] and job["cache_shapes"] != shapes:
        raise ValueError(
            "this model's cache is not laid out as its config says, so keys cannot be moved or spliced apart. "
            "It may be split by head over GPUs, or run by another release of transformers"
        )
    first = samples[0][1]
    return {
        "model": model,
        "job": job,
        "report": report,
        "bank": [[x.new_zeros(x.shape[1], job["slots"] + 1, x.shape[3]) for x in pair] for pair in samples],
        "cache_name": cache_name,
        "cache_class": type(cache),
        "dtype": first.dtype,
        "device": first.device,
        "sharded": any(keys.device != first.device for keys, _ in samples),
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


def gather_cache(run: Execution, slots: torch.Tensor) -> Any:
    """A new cache holding the bank's `slots` [rows, past]; a pass on it cannot alter the bank.

    It is built without a config, so that no layer crops to a sliding window: masks do that.
    """
    cache = run["cache_class"]()
    if slots.numel():
        for layer, (keys, values) in enumerate(run["bank"]):
            cache.update(keys[:, slots].transpose(0, 1), values[:, slots].transpose(0, 1), layer)
    return cache


def forward(run: Execution, inputs: dict[str, Any], cache: Any, distance: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """Logits [rows, kept, vocab] and the grown cache. `distance` is as for `attention_masks`.

    `logits_to_keep` must not be a tensor: nnsight would put it on the first GPU, and the last one indexes with it.
    """
    mask = attention_masks(distance, run["job"]["masking"], run["dtype"])
    inputs = {**inputs, "attention_mask": mask, run["cache_name"]: cache}
    if run["sharded"] and not run["shares_memory"]:
        inputs["cache_tensors"] = movable(cache)
    output = traced(run["model"], inputs)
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
    for layer in cache.layers:
        layer.keys, layer.values = (torch.nn.Parameter(x, requires_grad=False) for x in (layer.keys, layer.values))
        tensors += [layer.keys, layer.values]
    return torch.nn.ParameterList(tensors)
