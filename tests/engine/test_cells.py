"""The study's six cells against the oracle, on many architectures."""

from dataclasses import replace

import pytest
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.queries import Generate, choice
from kvsplice.interventions.states import State, with_stale_reply

from tests.engine.bench import (
    DONOR,
    EDITED,
    PARAPHRASE,
    PROBE,
    QUESTION,
    REPLY,
    VISIBLE,
    close,
    equally_long,
    gap,
    slow,
)
from tests.tiny import FAMILIES, OUTSIDE_FAMILIES, WINDOW, WINDOWED


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, "as-generated") for family in FAMILIES),
        *(slow(family, "as-generated") for family in ("smol", *OUTSIDE_FAMILIES)),
        slow("qwen3", "template"),
    ],
)
def test_six_cells_match_the_oracle(bench, family, layout):
    model = bench(family)
    chat, oracle, engine = Chat(model.checkpoint, layout), model.oracle, model.engine()
    question, edited, donor, paraphrase = equally_long(oracle.opening, QUESTION, EDITED, DONOR, PARAPHRASE)
    cells = {
        "own_full": (question, question),
        "off_recomputed": (edited, edited),
        "off_cached": (edited, question),
        "off_donor": (edited, donor),
        "rev_mis": (question, edited),
        "off_paraphrase": (edited, paraphrase),
    }
    [reply] = engine.run([Generate(State(chat.generation_prompt(question)), 8, chat.stops)])
    assert reply.ids == oracle.greedy(oracle.prefill(oracle.opening(question)), 8, chat.stops)

    states = [
        with_stale_reply(chat.opening(visible), chat.opening(source), reply.ids).then(chat.probe_turn(PROBE))
        for visible, source in cells.values()
    ]
    answers = engine.run([*map(model.score, states), *(Generate(state, 4, chat.stops) for state in states)])
    scores = dict(zip(cells, answers[:6], strict=True))
    for (name, questions), generation in zip(cells.items(), answers[6:], strict=True):
        past = oracle.cell(*(oracle.opening(text, layout) for text in questions), reply.ids, oracle.tail(PROBE))
        assert scores[name] == close(model.expected(past)), name
        assert choice(scores[name][:2])[0] == close(oracle.log_odds(past, *model.candidates[:2])), name
        assert generation.ids == oracle.greedy(past, 4, chat.stops), name
    assert gap(scores["off_cached"], scores["off_recomputed"]) > VISIBLE


@pytest.mark.parametrize("family", WINDOWED)
def test_windows_and_chunks_match_a_plain_forward_pass(bench, family):
    model = bench(family)
    ids = model.chat.encode_document(" ".join([QUESTION, REPLY, EDITED, DONOR] * 3))
    assert len(ids) > 2 * WINDOW
    lengths = (WINDOW - 2, WINDOW, WINDOW + 1, len(ids))
    states = [State(ids[:length]) for length in lengths]
    answers = model.engine(pass_tokens=40).run([*map(model.score, states), *(Generate(s, 5, ()) for s in states)])
    pasts = [model.oracle.prefill(state.ids) for state in states]
    assert answers[:4] == [close(model.expected(past)) for past in pasts]
    assert [generation.ids for generation in answers[4:]] == [model.oracle.greedy(past, 5) for past in pasts]
    unlimited = replace(model.architecture, masking={"window": None, "chunk": None, "per_layer_type": False})
    # Alone, it would take the model's own mask.
    packed = [model.score(states[3]), model.score(State((7, 8)))]
    assert gap(answers[3], Engine(unlimited, model.backend).run(packed)[0]) > VISIBLE


def test_the_probe_is_encoded_on_top_of_the_splice(bench):
    model = bench()
    oracle = model.oracle
    opening, edited, reply, turn = model.conversation()
    recomputed, source = oracle.prefill(edited + reply + turn[:-1]), oracle.prefill(opening + reply)
    pasted = oracle.extend(oracle.overwrite(recomputed, len(edited), source, len(opening), len(reply)), turn[-1:])
    [cached] = model.read(with_stale_reply(edited, opening, reply).then(turn))
    assert gap(cached, model.expected(pasted)) > VISIBLE
    assert cached == close(model.expected(oracle.cell(edited, opening, reply, turn)))
