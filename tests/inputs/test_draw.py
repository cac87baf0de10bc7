import pytest
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.questions import QUESTIONS
from kvsplice.beds.items.source import Sampling
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint

from tests.tiny import SMOL

POOL = built_in_pool()


def drawn(chat, count, **sampling):
    return QUESTIONS.draw(chat, Sampling(POOL, **sampling), count)


@pytest.fixture(scope="module", params=["smol", "qwen3"])
def chat(request, tiny):
    return Chat(open_checkpoint(SMOL if request.param == "smol" else str(tiny("qwen3"))))


def test_the_pool_yields_two_disjoint_sets_of_closed_length_matched_triads(chat):
    first, second = (drawn(chat, 120, item_set=item_set).items for item_set in (1, 2))
    assert len({item.question for item in first + second}) == 240
    assert sum(bool(item.paraphrase) for item in first) >= 53
    about, encode = {q.question: q for q in POOL.questions}, chat.checkpoint.tokenizer.encode
    for items in (first, second):
        for index, item in enumerate(items):
            roles = (item.question, item.edited_question, item.donor_question)
            assert set(roles) == {other.question for other in items[index - index % 3 :][:3]}
            assert len({about[q].topic for q in roles}) == len({about[q].answer.lower() for q in roles}) == 3
            assert len({len(encode(text)) for text in (*roles, item.paraphrase or item.question)}) == 1
        assert len({item.edited_question for item in items}) == len({item.donor_question for item in items}) == 120


def test_a_smaller_run_is_a_prefix_and_every_question_is_accounted_for(chat):
    usable = len(POOL.questions) - sum(drawn(chat, 1).dropped.values())
    assert drawn(chat, usable).items[:31] == drawn(chat, 31).items != drawn(chat, 31, seed=1).items


def test_the_pool_is_as_large_as_the_method_asks():
    assert len(POOL.questions) >= 270
    assert all(question.topic and question.answer for question in POOL.questions)
    assert 2 * sum(bool(q.paraphrase and q.improbable_reply) for q in POOL.questions) >= len(POOL.questions)
