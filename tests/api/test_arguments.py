"""Masks, seeds, limits and values of the wrong kind, as a user's script gives them."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import kvsplice
from kvsplice import KvspliceError


@pytest.fixture(scope="module")
def model(tiny):
    return kvsplice.load(tiny("plain"), dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def stale(model):
    return model.splice("Who wrote this?", "What is the capital?", reply="The first word of you")


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, pd.Series, lambda mask: list(torch.tensor(mask))])
def test_a_mask_selects(stale, kind):
    def reading(state):
        return state.log_probs("Is it?", ["Yes"])["Yes"]

    refreshed = stale.refresh(1, kind([False, False, True, True, False]))
    assert refreshed.tokens().query("turn == 1").kv.tolist() == ["stale", "stale", "inherited", "inherited", "stale"]
    assert list(stale.kv(kind([False, False, True]))) == [2]
    masked = stale.mix(0, layers=kind([False, False, True]), heads=kind([False, True]))
    assert reading(masked) == reading(stale.mix(0, layers=2, heads=1)) != reading(stale.mix(0, layers=[0, 1]))
    assert list(stale.attention("Is it?", turn=kind([False, True]))) == ["turn 1", "probe"]
    with pytest.raises(KvspliceError, match="has 2 entries, and there are 3 layers"):
        stale.kv(kind([True, False]))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model, state: kvsplice.run_bed(3, model), "A plan is a bed's name, a TOML file or a dictionary"),
        (lambda model, state: kvsplice.run_bed("fit", model, items="3"), "items must be a whole number"),
        (lambda model, state: kvsplice.run_audit(3, model), "cases must be a list"),
        (lambda model, state: kvsplice.load_run(None), "run must be"),
        (lambda model, state: model.splice("Who?", "Why?", max_tokens=2.5), "max_tokens must be"),
        (lambda model, state: state.ask("Why?", temperature="hot"), "temperature must be a number"),
        (lambda model, state: state.kv(True), "Layers are whole numbers"),
        (lambda model, state: state.kv([True, 2]), "Layers are whole numbers"),
        (lambda model, state: state.refresh(True), "turn must be a whole number"),
        (lambda model, state: model.ask_all([state], "Why?", temperature=1, seed="one"), "A seed is a whole number"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(model, stale, call, cause):
    with pytest.raises(KvspliceError, match=cause):
        call(model, stale)


def test_states_draw_independently_and_the_same_in_any_batch(model, stale):
    # All but the same distribution, so that shared noise would give one answer.
    states = [stale.mix(1 - number / 1e4) for number in range(40)]
    likeliest = stale.ask("Is it?", max_tokens=1)
    chance = math.exp(max(model.log_probs_all([stale], "Is it?", [likeliest])[0].values()))
    for batch in (states, [stale] * 40):
        counts = [model.ask_all(batch, "Is it?", max_tokens=1, temperature=1, seed=seed) for seed in range(5)]
        assert min(len(set(answers)) for answers in counts) > 10
        assert sum(answers.count(likeliest) for answers in counts) < 200 * chance + 4 * math.sqrt(200 * chance) + 5

    options = {"max_tokens": 4, "temperature": 1, "seed": 7}
    together = model.ask_all(states[:6], "Is it?", **options)
    assert together == [state.ask("Is it?", **options) for state in states[:6]]
    assert model.ask_all(states[5:2:-1], "Is it?", **options) == together[5:2:-1]
    assert model.ask_all([states[0]] * 2, "Is it?", **options | {"seed": [7, 7]}) == together[:1] * 2


def test_a_state_says_whether_its_reply_reached_the_limit(model, stale):
    short, usual = (model.splice("Who wrote this?", "Who is this?", **limit) for limit in ({"max_tokens": 3}, {}))
    assert [len(state.tokens().query("turn == 1")) for state in (short, usual)] == [3, 40]
    assert all(state.reply_cut for state in (short, usual, short.recomputed(), short.refresh()))
    assert "cut" in repr(short)
    assert not any(state.reply_cut for state in (stale, short.edit(1, "No."), short.then(["And?", "So."])))
