"""The engine on hybrids, against an oracle that uses no cache."""

import random

import pytest
from kvsplice.interventions import splice
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import job_bytes
from kvsplice.interventions.models.admission import admit
from kvsplice.interventions.models.proof import trial
from kvsplice.interventions.queries import Generate
from kvsplice.interventions.states import Span, State, with_stale_reply
from transformers import AutoConfig

from tests.engine.bench import TOLERANCE, VISIBLE, close, gap, slow
from tests.hybrids.oracle import Stale
from tests.tiny import HYBRIDS

FAMILIES = [None, *map(slow, HYBRIDS)]


def spans_of(oracle, state):
    return [
        Stale(s.start, s.length, oracle.inputs(s.source.ids, spans_of(oracle, s.source)), s.source_start)
        for s in state.spans
    ]


def expected(model, state):
    return tuple(model.oracle.after(state.ids, spans_of(model.oracle, state))[-1][list(model.candidates)].tolist())


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_texts_of_unequal_lengths_and_several_spans(hybrid, family):
    model = hybrid(family)
    opening, edited, reply, turn = model.conversation()
    stale = with_stale_reply(edited, opening, reply)
    moved = with_stale_reply(edited[:-5], opening, reply)
    # Its first span's source is itself stale.
    twice = State(
        moved.ids + turn[:9] + reply, (*moved.spans, Span(len(moved.ids) + 9, len(reply), stale, len(edited)))
    )
    states = [stale.then(turn), moved.then(turn[:7]), twice.then(turn[:3]), State(opening[:2]), stale.then(turn[:1])]
    engine = model.engine()
    scores = engine.run([model.score(state) for state in states])
    assert scores == [close(expected(model, state)) for state in states]
    assert gap(scores[0], expected(model, State(states[0].ids))) > VISIBLE
    caps = (4, 4, 4, 3, 4)
    texts = engine.run([Generate(state, cap, ()) for state, cap in zip(states, caps, strict=True)])
    for state, cap, text in zip(states, caps, texts, strict=True):
        assert text.ids == model.oracle.text(state.ids, spans_of(model.oracle, state), cap)


@pytest.mark.parametrize("family", [None, slow("lfm2"), slow("falcon_h1"), slow("nemotron_h")])
def test_no_packing_or_choice_of_snapshots_changes_an_answer(hybrid, family):
    model, draw = hybrid(family), random.Random(0)
    states = [State(tuple(draw.choices(range(10, 200), k=12)))]
    for _ in range(12):
        base, source = draw.choice(states), draw.choice(states)
        start = base.prefix(draw.randint(1, len(base.ids)))
        begin = draw.randrange(len(source.ids))
        span = Span(len(start.ids), draw.randint(0, len(source.ids) - begin), source, begin)
        ids = (
            start.ids
            + source.ids[begin : begin + span.length]
            + tuple(draw.choices(range(10, 200), k=draw.randint(1, 9)))
        )
        states.append(State(ids, (*start.spans, span)))
    answers = [close(expected(model, state)) for state in states]
    for limits in ({}, {"snapshot_worth": 1}, {"snapshot_worth": 4, "pass_tokens": 7}):
        assert model.engine(**limits).run([model.score(state) for state in states]) == answers


def test_a_row_that_stops_early_leaves_the_others_their_states(hybrid):
    model = hybrid()
    opening, edited, _, turn = model.conversation()
    everything = tuple(range(model.architecture.vocabulary))
    queries = [Generate(State(opening), 4, everything), Generate(State(edited), 4, ()), Generate(State(turn), 4, ())]
    texts = [answer.ids for answer in model.engine().run(queries)]
    assert texts == [(), model.oracle.text(edited, (), 4), model.oracle.text(turn, (), 4)]


def test_a_shared_prefix_is_encoded_once_and_its_states_are_counted(hybrid):
    model = hybrid()
    prefix = tuple(range(10, 110))
    plan = Plan(model.architecture, [Generate(State((*prefix, last, 7)), 2, ()) for last in range(10, 40)])
    job = plan.job(model.engine().limits)
    assert sum(len(step["ids"]) for step in job["steps"] if step["op"] == "prefill") == len(prefix) + 30
    assert sum(len(step["reads"]) for step in job["steps"] if step["op"] == "take_snapshots") == len(prefix) + 30
    # Two layers, each with a convolution of 64 channels over 4 tokens, and 4 heads of 8 by 8.
    assert (state := model.architecture.recurrent_bytes.state) == 2 * (64 * 4 + 4 * 8 * 8) * 4
    sizes = (job_bytes(model.architecture, "float32", {**job, "snapshots": count}) for count in (job["snapshots"], 0))
    assert next(sizes) - next(sizes) >= 30 * state


@pytest.mark.parametrize("family", ["lfm2", slow("qwen3_5_text"), slow("granitemoehybrid")])
def test_an_engine_that_packs_branches_into_one_row_is_refused(tiny, family, monkeypatch):
    def in_one_row(run, step):
        for layer, mixer in run["mixers"].items():
            run["bank"][layer]["inputs"][0][step["writes"]] = mixer["norm"].output[0]

    config = AutoConfig.from_pretrained(tiny(family, real=""))
    monkeypatch.setattr(trial, "PROVED", {})
    monkeypatch.setattr(splice, "run_recurrent_layers", in_one_row)
    with pytest.raises(KvspliceError, match="nats on a short text in a packed pass"):
        admit(config, family)


@pytest.mark.slow
def test_jamba_is_refused_with_its_cause():
    with pytest.raises(KvspliceError, match="nats on several tokens at once on top of a stored recurrent state"):
        admit(AutoConfig.for_model("jamba", num_hidden_layers=8), "x")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["falcon_h1", "nemotron_h", "qwen3_5", "qwen3_next"])
def test_configs_of_full_size_are_proved(model_type):
    architecture = admit(AutoConfig.for_model(model_type), model_type)
    assert architecture.mixers
    assert max(architecture.proof.gaps.values()) < TOLERANCE
