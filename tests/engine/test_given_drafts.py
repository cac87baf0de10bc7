"""A draft changes how many passes an answer takes, and never its text."""

import random
from dataclasses import replace

import pytest
from kvsplice.beds.core.cells import OFF_RECOMPUTED
from kvsplice.beds.core.wordings import VR
from kvsplice.beds.items.item import Item
from kvsplice.beds.stale_copy import COPY_REPLY
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.queries import Generate
from kvsplice.interventions.states import State, with_stale_reply

from tests.engine.bench import DONOR, PARAPHRASE, slow
from tests.engine.sandbox import Socket
from tests.oracle import Past


def spoiled(text, draw):
    """`text`, perhaps cut short, run on, or wrong from some token."""
    ids = [*text, 7, 8][: draw.randint(0, len(text) + 2)]
    if ids and draw.random() < 0.5:
        ids[draw.randrange(len(ids))] = 9
    return tuple(ids)


def drafted_queries(model, seed):
    """Stale rows of unequal contexts, which stop or are cut, each with a doubtful draft."""
    draw, (opening, edited, reply, turn) = random.Random(seed), model.conversation()
    states = [with_stale_reply(edited[: len(edited) - cut], opening, reply).then(turn[cut:]) for cut in range(6)]
    free = model.engine().run([Generate(state, 12, ()) for state in states])
    return [
        Generate(state, cap, text.ids[draw.randrange(16) :][:1], draft=spoiled(text.ids, draw))
        for state, text in zip(states, free, strict=True)
        for cap in (1, 3, 12, 12, 12, 12)
    ]


@pytest.mark.parametrize("family", ["plain", "gemma2", *map(slow, ("gpt_oss", "llama4", "gemma4", "deepseek_v3"))])
@pytest.mark.parametrize(("seed", "limits"), [(0, {}), (1, {"pass_tokens": 16, "decode_rows": 5})])
def test_any_draft_gives_the_undrafted_text(bench, family, seed, limits):
    model = bench(family)
    queries = drafted_queries(model, seed)
    assert model.engine(**limits).run(queries) == model.engine().run([replace(query, draft=()) for query in queries])


def test_behind_a_sandbox_too(bench):
    model = bench()
    queries = drafted_queries(model, 2)
    expected = model.engine().run([replace(query, draft=()) for query in queries])
    assert Socket(model.checkpoint, "float32").engine.run(queries) == expected


@pytest.mark.parametrize(("right", "passes"), [(12, 2), (8, 5), (0, 12)])
def test_a_right_draft_takes_one_pass_and_gives_the_oracles_text(bench, right, passes):
    model, state = bench(), State(tuple(range(10, 40)))
    text = model.oracle.greedy(model.oracle.extend(Past(), state.ids), 12, [])
    draft = (*text[:right], *(token + 1 for token in text[right:]))
    plan = Plan(model.architecture, [Generate(state, 12, (), draft=draft)])
    output = model.backend.execute(plan.job(model.backend.limits))
    assert (plan.answers(output)[0].ids, output["traces"]) == (text, passes)


def test_a_draft_outside_the_vocabulary_is_refused(bench):
    with pytest.raises(KvspliceError, match="out of range"):
        bench().engine().run([Generate(State((5, 6)), 4, (), draft=(5, 10**7))])


def test_a_long_copy_is_drafted_and_a_short_one_is_not(bench):
    chat = bench().chat
    item = Item("main-000", "main", "Who?", "When?", DONOR, PARAPHRASE).with_reply(tuple(range(10, 50)), chat)
    drafts = [probe.pose(chat, item, OFF_RECOMPUTED, None).query.draft for probe in (COPY_REPLY, VR)]
    assert drafts == [item.reply_ids, ()]
