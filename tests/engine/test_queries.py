"""Each kind of query against the oracle, and the queries that are refused."""

import json
import shutil

import pytest
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import CacheDistance, Closing, Divergence, Generate, Score
from kvsplice.interventions.states import Span, State, with_stale_reply

from tests.engine.bench import PROBE, VISIBLE, Bench, close, item_tokens
from tests.tiny import CHATML

THINKING = CHATML + "{% if add_generation_prompt and not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"


def cached(model, turn=None):
    """`off_cached` for the engine and for the oracle."""
    opening, edited, reply, usual_turn = model.conversation()
    turn = turn or usual_turn
    return with_stale_reply(edited, opening, reply).then(turn), model.oracle.cell(edited, opening, reply, turn)


def test_continuations_of_several_tokens_are_scored_whole(bench):
    model = bench()
    state, past = cached(model)
    continuations = ((10, 11, 12), (10, 11), (10, 13, 12, 40), (14,))
    [scores] = model.engine().run([Score(state, continuations)])
    assert scores == close(tuple(model.oracle.score(past, ids) for ids in continuations))


def test_divergence_is_from_the_reference(bench):
    model = bench()
    state, past = cached(model)
    ours, theirs = (model.oracle.log_probs(p) for p in (past, model.oracle.prefill(state.ids[:-1])))
    forward, backward = ((p.exp() * (p - q)).sum().item() for p, q in ((theirs, ours), (ours, theirs)))
    assert abs(forward - backward) > VISIBLE
    assert model.engine().run([Divergence(state, State(state.ids[:-1])), Divergence(state, state)]) == close(
        [forward, 0]
    )


def test_rounding_does_not_show_as_divergence(bench):
    model = bench()
    ids = cached(model)[0].ids
    pairs = [(State(ids[:end]), State(ids[:end], first_position=3)) for end in range(10, 30)]
    assert max(model.engine().run([Divergence(*pair) for pair in pairs])) < 1e-9


def test_cache_distance_is_per_layer(bench):
    model = bench()
    state, past = cached(model)
    indices = state.spans[0].indices
    expected = [
        max(((a - b)[:, :, indices].norm() / b[:, :, indices].norm()).item() for a, b in zip(*pairs, strict=True))
        for pairs in zip(past.layers, model.oracle.prefill(state.ids).layers, strict=True)
    ]
    assert model.engine().run([CacheDistance(state, State(state.ids), indices)]) == [close(tuple(expected))]


def test_generation_ends_at_a_stop_or_at_the_cap(bench):
    model = bench()
    state, past = cached(model)
    free = model.oracle.greedy(past, 6)
    assert len(set(free)) == 6
    answers = model.engine().run([Generate(state, 5, stops) for stops in ((), free[:1], free[4:], free[5:])])
    assert [(g.ids, g.truncated) for g in answers] == [
        (free[:5], True),
        ((), False),
        (free[:4], False),
        (free[:5], True),
    ]


def test_thinking_is_closed_naturally_or_by_force(bench):
    model = bench(template=THINKING)
    state, past = cached(model, item_tokens(model.chat, thinking=True).probe_turn(PROBE))
    closing = model.chat.thinking_closing(model.candidates)
    natural, forced = closing.natural, closing.forced
    # A random model never writes </think>, so a token that it does write stands in for it.
    early = model.oracle.greedy(past, 4)[3:]
    cases = [(early, early + natural[1:], False), (early, natural, False), (natural[:1], natural, True)]
    answers = model.engine().run(
        [Generate(state, 6, stops, Closing(ending, forced, model.candidates)) for stops, ending, _ in cases]
    )
    for (stops, ending, truncated), answer in zip(cases, answers, strict=True):
        ids, closed = model.oracle.think(past, 6, stops, ending, forced)
        assert (answer.ids, answer.truncated) == (ids, truncated)
        assert answer.log_probs == close(model.expected(closed))


def test_greedy_ignores_the_generation_config(tiny, bench, tmp_path):
    folder = shutil.copytree(tiny("plain"), tmp_path / "sampling")
    state, past = cached(bench())
    expected = bench().oracle.greedy(past, 12)
    settings = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "suppress_tokens": expected[:1]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert Bench(folder).engine().run([Generate(state, 12, ())])[0].ids == expected


def test_a_finished_row_does_not_run_past_the_context(bench):
    model = bench("gpt2", max_position_embeddings=32)
    full = State(tuple(range(10, 40)))
    closed = [Generate(State((5, token)), 2, (), Closing((7,), (7,) * 6, (8,))) for token in range(12)]
    answers = model.engine().run([Generate(full, 2, ()), *closed])
    assert answers[0].ids == model.oracle.greedy(model.oracle.prefill(full.ids), 2)


SHORT = State((5, 6, 7))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (Score(State(()), ((5,),)), "at least one token"),
        (Score(State(()), ((5, 6),)), "at least one token"),
        (Score(SHORT, ((),)), "at least one token"),
        (Score(SHORT, ((-1,),)), "Token -1 is out of range"),
        (Score(State((10**6,)), ((5,),)), "Token 1000000 is out of range"),
        (Score(SHORT.overlaid(Span(1, 2, SHORT, 1)), ((5,),)), "fresh token"),
        (Generate(SHORT, 0, ()), "at least one token"),
        (Generate(SHORT, 4094, ()), "context holds 4,096"),
        (Generate(SHORT, 2, (), Closing((5,), (), (6,))), "at least one token"),
        (Generate(SHORT, 2, (), Closing((5,), (5,), (-1,))), "out of range"),
        (CacheDistance(SHORT, SHORT, range(0)), "at least one token"),
    ],
)
def test_an_unanswerable_query_is_refused(bench, query, message):
    with pytest.raises(KvspliceError, match=message):
        bench().engine().run([query])


@pytest.mark.parametrize(
    "query",
    [Score(SHORT, ((5,),)), Generate(SHORT, 2, ()), Divergence(SHORT, SHORT), CacheDistance(SHORT, SHORT, range(3))],
    ids=lambda query: type(query).__name__,
)
def test_nan_is_an_error_and_never_an_answer(tiny, query):
    model = Bench(tiny("plain"))
    model.backend.module.model.layers[1].self_attn.v_proj.weight.fill_(float("nan"))
    with pytest.raises(KvspliceError, match="NaN"):
        model.engine().run([query])
