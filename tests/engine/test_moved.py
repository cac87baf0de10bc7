"""Spans that land at other positions than their source's."""

import pytest
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.states import Part, Span, State, with_stale_reply

from tests.engine.bench import VISIBLE, close, gap, slow
from tests.tiny import FAMILIES

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1024}
# Halves, partial, interleaved, absent from some layers, in a compressed cache, and different by layer.
LAYOUTS = ("plain", "gpt_neox", "glm4", "cohere2", "llama4", "deepseek_v3", "gemma4")
ROTARY = [
    *((family, {}) if family in LAYOUTS else slow(family, {}) for family in FAMILIES if family != "gpt2"),
    ("plain", {"rope_parameters": YARN}),
    ("phi3", {"partial_rotary_factor": 0.5}),
]


@pytest.mark.parametrize(("family", "options"), ROTARY, ids=str)
def test_moved_spans_match_the_oracle(bench, family, options):
    model = bench(family, **options)
    opening, edited, reply, turn = model.conversation()
    turn = turn[:6]
    for visible in (edited + reply[:5], edited[:-3]):
        ids, span = visible + reply + turn, (len(visible), len(reply), opening + reply, len(opening))
        rotated, unrotated = model.read(
            *(State(ids, (Span(*span[:2], State(span[2]), span[3], rotate=rotate),)) for rotate in (True, False))
        )
        assert rotated == close(model.expected(model.oracle.spliced(ids, [span])))
        assert unrotated == close(model.expected(model.oracle.spliced(ids, [span], rotate=False)))
        assert gap(rotated, unrotated) > VISIBLE


@pytest.mark.parametrize("first_rotates", [True, False])
def test_a_span_moved_twice_is_rotated_for_where_it_ends(bench, first_rotates):
    model = bench()
    opening, edited, reply, turn = model.conversation()
    first = Span(5, len(reply), State(opening + reply), len(opening), rotate=first_rotates)
    second = Span(9, len(reply), State(edited[:5] + reply, (first,)), 5)
    [ours] = model.read(State(edited[:9] + reply + turn, (second,)))
    assert ours == close(model.expected(model.oracle.cell(edited[:9], opening, reply, turn)))


def test_keys_rotated_for_several_positions_are_not_rotated_again(bench):
    source = State((5, 6, 7, 8))
    mixed = State((5, 7, 8), (Span(1, 2, source, 2, rotate=False), Span(1, 2, source, 2, Part(layers=(1,)))))
    with pytest.raises(KvspliceError, match="rotated for different positions"):
        bench().read(State((5, 7, 8, 9), (Span(1, 2, mixed, 1),)))


def test_learned_positions_cannot_be_rotated(bench):
    model = bench("gpt2")
    opening, edited, reply, turn = model.conversation()
    assert model.read(with_stale_reply(edited, opening, reply).then(turn))
    with pytest.raises(KvspliceError, match="no rotary positions"):
        model.read(with_stale_reply(edited[:-2], opening, reply).then(turn))
