"""In bf16, the engine is as close to the float32 oracle as plain transformers in bf16 is."""

from statistics import fmean

import pytest
import torch
from kvsplice.interventions.queries import Generate, Score
from kvsplice.interventions.states import State, with_stale_reply
from transformers import AutoModelForCausalLM

from tests.engine.bench import Bench
from tests.hybrids.oracle import Uncached
from tests.tiny import DEVICE

TOKENS = list(range(200))
# Rounding differs from kernel to kernel, though not in its size.
SLACK = 3


def distance(ours, theirs):
    return fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))


def read(model, *states):
    return model.engine().run([Score(state, tuple((token,) for token in TOKENS)) for state in states])


@torch.no_grad()
def rounding(model, ids):
    """How far plain transformers in bf16 lies from the oracle, over the last tokens of `ids`."""
    plain = AutoModelForCausalLM.from_pretrained(model.checkpoint.name, dtype=torch.bfloat16, device_map=DEVICE)
    rounded, exact = (
        module(torch.tensor([ids], device=module.device), use_cache=False).logits[0, -8:].float().log_softmax(-1).cpu()
        for module in (plain, model.oracle.model)
    )
    return (rounded - exact)[:, TOKENS].abs().mean().item()


@pytest.mark.parametrize("family", ["plain", "qwen3_own", "gemma3_text", "qwen3_5_text"])
def test_a_stale_reply_is_read_as_the_oracle_reads_it(tiny, family):
    model = Bench(tiny(family, real="", initializer_range=0.15), "bfloat16")
    oracle = model.oracle = Uncached(model.checkpoint.name)
    opening, edited, reply, turn = (tuple(range(*ends)) for ends in ((10, 22), (30, 42), (50, 70), (80, 83)))
    ids, spans = (*edited, *reply, *turn), [oracle.reply_after(opening, reply, len(edited))]
    stale, fresh = (oracle.after(ids, own)[-1, TOKENS].tolist() for own in (spans, []))
    state, allowed = with_stale_reply(edited, opening, reply).then(turn), SLACK * rounding(model, ids)
    assert distance(stale, fresh) > 2 * allowed, "rounding would hide a missing splice"
    for ours, expected in zip(read(model, state, State(ids)), (stale, fresh), strict=True):
        assert distance(ours, expected) < allowed

    [text] = model.engine().run([Generate(state, 8, ())])
    steps = oracle.after((*ids, *text.ids), spans)[len(ids) - 1 :]
    assert max(step.max() - step[token] for token, step in zip(text.ids, steps, strict=False)) < SLACK * allowed


@pytest.mark.parametrize("length", [33, 65, 129])
def test_one_kv_head_at_the_lengths_that_cuda_masks_wrongly(tiny, length):
    model = Bench(tiny("plain", num_key_value_heads=1, initializer_range=0.15), "bfloat16")
    ids = tuple(range(10, 10 + length))
    expected = model.oracle.log_probs(model.oracle.prefill(ids))[TOKENS].tolist()
    assert distance(read(model, State(ids))[0], expected) < SLACK * rounding(model, ids)
