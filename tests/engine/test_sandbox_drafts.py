"""Behind a sandbox, drafts give the text of step-by-step decoding, and the cache stays with the model."""

import random

import pytest
import torch
from kvsplice.interventions.execution import speculation
from kvsplice.interventions.queries import Closing, Generate
from kvsplice.interventions.states import State, with_stale_reply

from tests.engine.bench import close, slow
from tests.engine.sandbox import Socket
from tests.oracle import Past


def generations(model):
    """Rows of unequal contexts that stop, close by themselves, or are cut and closed."""
    opening, edited, reply, turn = model.conversation()
    states = [with_stale_reply(edited[: len(edited) - cut], opening, reply).then(turn[cut:]) for cut in (0, 2, 5)]
    free = model.engine().run([Generate(state, 9, ()) for state in states])
    closings = [Closing((text.ids[4], 6), (7, 8), model.candidates) for text in free]
    return [
        *(Generate(state, 9, text.ids[stop:][:1]) for state, text, stop in zip(states, free, (0, 3, 9), strict=True)),
        *(Generate(state, 9, (), closing) for state, closing in zip(states, closings, strict=True)),
        Generate(states[0], 9, (), Closing((5, 6), (7, 8), model.candidates)),
    ]


def assert_same(ours, expected):
    assert [(text.ids, text.truncated) for text in ours] == [(text.ids, text.truncated) for text in expected]
    assert [text.log_probs for text in ours] == [close(text.log_probs) for text in expected]


@pytest.mark.parametrize("family", ["plain", "gemma2", *map(slow, ("gpt_oss", "llama4", "gemma4", "deepseek_v3"))])
def test_drafts_give_the_same_generations(bench, family):
    model = bench(family)
    queries = generations(model)
    assert_same(Socket(model.checkpoint, "float32").engine.run(queries), model.engine().run(queries))


@pytest.mark.parametrize("wrong", [0.2, 1])
def test_a_wrong_draft_changes_nothing(bench, monkeypatch, wrong):
    model, generated, generator = bench(), speculation.generated, random.Random(0)

    def spoiled(run, inputs):
        return (
            torch.tensor(
                [[t + 1 if generator.random() < wrong else t for t in row] for row in generated(run, inputs).tolist()]
            )
            % 100
        )

    monkeypatch.setattr(speculation, "generated", spoiled)
    queries = generations(model)
    assert_same(Socket(model.checkpoint, "float32").engine.run(queries), model.engine().run(queries))


def test_a_draft_is_the_oracles_text(bench):
    model, state = bench(), State(tuple(range(10, 40)))
    [text] = Socket(model.checkpoint, "float32").engine.run([Generate(state, 12, ())])
    assert text.ids == model.oracle.greedy(model.oracle.extend(Past(), state.ids), 12, [])


def test_only_a_row_of_the_mask_grows_with_the_context(bench):
    socket, mask_row = Socket(bench().checkpoint, "float32"), 4 * (200 - 20)
    short, long = socket.bytes_per_token(20), socket.bytes_per_token(200)
    assert 0 < short <= long < short + 1.1 * mask_row
