"""The splice: capture a reply's keys and values (K/V) in one pass, and put them behind another question.

Say the model was asked Q and wrote the reply R. We show it another question, Q′, and keep R's old K/V:

    position     0 1 2    3 4    5 6
    source       Q Q Q    R R            prefill, and `capture` R's K/V
    visible      Q′Q′Q′   · ·            prefill Q′ alone, and `capture` its K/V
    spliced      Q′Q′Q′   R R            `overwrite` positions 3 and 4 with the source's K/V
    probed       Q′Q′Q′   R R    P P     prefill the probe P on that cache, and read its logits

The study's donor cell differs only in its source, where R follows a third question, Q″.

K/V are kept in a *bank*. For each layer it has keys and values of [kv_heads, slots, head_dim], and each stored token
has a *slot* in them, whatever its position. A pass is given a transformers cache of [batch, kv_heads, tokens,
head_dim], gathered from the slots of its prefix. With letters for slots, the example is this job, which `compile/`
writes and `execution/interpreter.py` runs:

    prefill     Q R and Q′                  captures R in slots a b, and Q′ in c d e
    overwrite   from a b to f g             f g are the slots of R behind Q′, which is never computed there
    prefill     P, on top of c d e f g      reads P's logits

Q R and Q′ share the first pass, under a mask that keeps them apart. Other splices are steps beside this one, in
`execution/`: `rope.py` moves keys to new positions, `partial.py` overwrites only some layers or heads, and
`recurrence.py` handles a hybrid's recurrent layers.

This code runs unchanged on NDIF, where weights are absent and whatever is read from the model is a copy. So it imports
only torch and `execution/`, takes plain values, and takes the cache back from each output.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from kvsplice.interventions.execution.caches import empty_cache, gathered, movable_tensors, set_layer
from kvsplice.interventions.execution.masks import attention_masks, packed_distances, padded_to_a_safe_length
from kvsplice.interventions.execution.reading import read_attention, read_logits
from kvsplice.interventions.execution.recurrence import run_recurrent_layers

if TYPE_CHECKING:
    from collections.abc import Callable

    from kvsplice.interventions.execution.state import Execution, Tokens
    from kvsplice.interventions.job import Overwrite, Prefill


def prefill(run: Execution, step: Prefill) -> None:
    """Run new tokens through the model on top of their prefix, capture their K/V, and read their logits."""
    cache = gather_cache(run, torch.tensor([step["reads"]], dtype=torch.long))
    tokens: Tokens = {
        "ids": torch.tensor([step["ids"]]),
        "positions": torch.tensor([step["positions"]]),
        # Which tokens each one sees, and how far back. The attention mask is made from this.
        "distances": packed_distances(step, run["job"]["query_heads"], run["layout"]["device"]),
    }
    logits, cache, attentions = forward(
        run,
        tokens,
        cache,
        logits_at=[readout["token"] for readout in step["readouts"]],
        with_attention=bool(step["attended"]),
        intervene=lambda: run_recurrent_layers(run, step),
    )

    # The cache now holds the prefix, and then the new tokens. One that no later step reads has no slot.
    slots = torch.tensor(step["writes"])
    stored = (slots >= 0).nonzero()[:, 0]
    capture(run, cache, len(step["reads"]) + stored, slots[stored])

    read_logits(run, step, logits[0])
    read_attention(run, step, attentions, tokens["distances"])


def capture(run: Execution, cache: Any, columns: torch.Tensor, slots: torch.Tensor, row: int = 0) -> None:
    """Copy some tokens' K/V from a pass's cache into the bank, in every layer.

    Args:
        cache: what the pass returned. Each layer's keys and values are [batch, kv_heads, tokens, head_dim].
        columns: [count], the tokens' places in that cache.
        slots: [count], where the bank is to keep them.
        row: which of the batch to take them from.
    """
    if not len(slots):
        return
    for layer in run["layout"]["kv_layers"]:
        cached = cache.layers[layer]
        run["bank"][layer]["keys"][:, slots] = cached.keys[row][:, columns]
        run["bank"][layer]["values"][:, slots] = cached.values[row][:, columns]


def overwrite(run: Execution, step: Overwrite) -> None:
    """The splice itself: in every layer, the reply's slots take the K/V that were captured in its source."""
    reply, source = torch.tensor(step["writes"]), torch.tensor(step["reads"])
    for layer in run["bank"].values():
        for tensor in layer.values():  # The keys and the values, each [kv_heads, slots, head_dim].
            tensor[:, reply] = tensor[:, source]


def gather_cache(run: Execution, slots: torch.Tensor, snapshots: list[int] | None = None) -> Any:
    """A new transformers cache with the K/V of the bank's `slots` [batch, tokens]. A pass on it cannot alter the bank.

    For a hybrid, `snapshots` names the recurrent state from which each row of the batch goes on.
    """
    cache = empty_cache(run, snapshots, slots.shape[1])
    if slots.numel():
        for layer in run["layout"]["kv_layers"]:
            keys, values = run["bank"][layer]["keys"], run["bank"][layer]["values"]
            set_layer(cache, layer, gathered(keys, slots), gathered(values, slots))
    return cache


def forward(
    run: Execution,
    tokens: Tokens,
    cache: Any,
    logits_at: list[int],
    *,
    with_attention: bool = False,
    intervene: Callable[[], None] | None = None,
) -> tuple[torch.Tensor, Any, list[torch.Tensor]]:
    """One pass of `tokens` on top of `cache`.

    Returns:
        The logits of the tokens at `logits_at`, as [batch, len(logits_at), vocab]; the cache with the tokens' K/V
        added; and if asked for, each layer's attention weights, as [batch, query_heads, tokens, columns].
    """
    layout = run["layout"]
    if run["job"]["pads_passes"]:
        tokens = padded_to_a_safe_length(tokens)
    inputs = {
        "input_ids": tokens["ids"],
        "position_ids": tokens["positions"],
        # Not a tensor, which nnsight would put on the first GPU, though the last one indexes with it.
        "logits_to_keep": logits_at,
        layout["cache_name"]: cache,
    }
    if tokens["distances"] is not None:
        inputs["attention_mask"] = attention_masks(tokens["distances"], run["job"]["masking"], layout["dtype"])
    if with_attention:
        inputs["output_attentions"] = True
    if layout["sharded"] and not layout["shares_memory"]:
        inputs["cache_tensors"] = movable_tensors(cache)

    output = trace(run["model"], inputs, intervene)

    grown_cache = output[layout["cache_name"]]
    # In NDIF's sandbox it is a copy, so decoding cannot append to it in place.
    layout["shares_memory"] = grown_cache is cache
    run["output"]["traces"] += 1
    attentions = [weights for weights in output.get("attentions") or () if weights is not None]
    return output["logits"], grown_cache, attentions


def trace(model: Any, inputs: dict[str, Any], intervene: Callable[[], None] | None = None) -> Any:
    """The nnsight trace of one forward pass. Its output holds the logits, and every layer's K/V in a cache.

    Args:
        model: an nnsight model, here or on a server.
        inputs: the arguments of the model's `forward`.
        intervene: runs inside the trace, where it may read and write the model's activations.
    """
    # A server's nnsight rejects a dict as `attention_mask`, so that travels under another name.
    has_several_masks = isinstance(inputs.get("attention_mask"), dict)
    if has_several_masks:
        inputs = dict(inputs)
        inputs["masks"] = inputs.pop("attention_mask")
    outputs = []
    # nnsight rebuilds the mask unless it meets a tensor argument that it does not know. The model ignores this one.
    with model.trace(**inputs, use_cache=True, already_batched=torch.ones(1)):
        if has_several_masks:
            args, kwargs = model.inputs
            kwargs["attention_mask"] = kwargs.pop("masks")
            model.inputs = args, kwargs
        if intervene:
            intervene()
        outputs.append(model.output)
    return outputs.pop()
