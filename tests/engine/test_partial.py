"""Splices of some layers, some heads, only keys or only values."""

import pytest
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import Part, Span, State, with_stale_reply

from tests.engine.bench import VISIBLE, close, gap


def partial(model, *parts):
    opening, edited, reply, turn = model.conversation()
    state = with_stale_reply(edited, edited, reply)
    for part in parts:
        state = state.overlaid(Span(len(edited), len(reply), State(opening + reply), len(opening), part))
    return state.then(turn)


# phi3 and gpt_neox fuse their projections; plain and phi3 group their query heads.
@pytest.mark.parametrize("family", ["plain", "phi3", "gpt_neox"])
@pytest.mark.parametrize(
    "parts",
    [
        [{"layers": (1,)}],
        [{"heads": (1,)}],
        [{"values": False}],
        [{"keys": False}],
        [{"layers": (2, 1), "heads": (0,), "keys": False}, {"layers": (1,), "values": False}],
    ],
    ids=str,
)
def test_a_partial_splice_matches_cache_surgery(bench, family, parts):
    model = bench(family)
    oracle = model.oracle
    opening, edited, reply, turn = model.conversation()
    past, source = oracle.prefill(edited + reply), oracle.prefill(opening + reply)
    for part in parts:
        past = oracle.overwrite(past, len(edited), source, len(opening), len(reply), **part)
    ours, recomputed = model.read(partial(model, *(Part(**part) for part in parts)), partial(model))
    assert ours == close(model.expected(oracle.extend(past, turn)))
    assert gap(ours, recomputed) > VISIBLE


def test_the_ends_of_a_layer_sweep_are_the_two_cells(bench):
    model = bench()
    opening, edited, reply, turn = model.conversation()
    every, none, first = model.read(*(partial(model, Part(layers)) for layers in ((0, 1, 2), (), (0,))))
    assert every == close(model.expected(model.oracle.cell(edited, opening, reply, turn)))
    assert none == close(model.expected(model.oracle.prefill(edited + reply + turn)))
    assert first == close(none)
    assert gap(every, none) > VISIBLE


# The model has four query heads, but only two K/V heads.
@pytest.mark.parametrize("part", [Part(layers=(3,)), Part(layers=(-1,)), Part(heads=(2,)), Part(heads=(-1,))], ids=str)
def test_a_part_outside_the_model_is_refused(bench, part):
    with pytest.raises(KvspliceError, match="out of range"):
        bench().read(partial(bench(), part))


def test_a_partial_span_needs_a_whole_one_beneath():
    with pytest.raises(KvspliceError, match="whole span beneath"):
        State((1, 2, 3), (Span(0, 2, State((1, 2)), 0, Part(layers=(1,))),))


@pytest.mark.parametrize("part", [Part(heads=(0,)), Part(keys=False), Part(values=False)], ids=str)
def test_a_compressed_cache_is_spliced_by_layer_only(bench, part):
    model = bench("deepseek_v3")
    assert gap(*model.read(partial(model, Part(layers=(1,))), partial(model))) > VISIBLE
    with pytest.raises(KvspliceError, match="one compressed vector"):
        model.read(partial(model, part))


def test_only_the_layers_and_heads_that_keep_kv_can_be_named(bench):
    model = bench("gemma4")
    assert [layer.shape for layer in model.architecture.cache] == [(2, 8, 8), (1, 16, 16)] * 2
    assert gap(*model.read(partial(model, Part(layers=(2,), heads=(1,))), partial(model))) > VISIBLE
    for part, message in [(Part(layers=(4,)), "this model has 0 to 3"), (Part(heads=(1,)), "layer 1 has 0 to 0")]:
        with pytest.raises(KvspliceError, match=message):
            model.read(partial(model, part))
