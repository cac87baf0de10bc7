import pytest
from kvsplice.beds.core.cells import OFF_CACHED, OFF_DONOR, OWN_FULL
from kvsplice.beds.core.classify import PoolIndex, classify, nearest_question
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.wordings import WHICH_Q
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.text import fill, find_phrase

ITEM = Item("main-000", 0, "What is 2 + 2?", "What is 2 + 25?", "Who's the author of Emma?", "It makes four.")
POOL = PoolIndex([ITEM.question, ITEM.edited_question, ITEM.donor_question, "Where is Lima?"])


def row(text, truncated=False):
    return Measurement(item="", cell="", probe="", prompt=WHICH_Q.text, text=text, truncated=truncated)


@pytest.mark.parametrize(
    ("text", "cell", "expected"),
    [
        ("What is 2 + 25?", OFF_CACHED, "visible"),
        ("> **“ｗhat  is 2 + 25”**.\n", OFF_CACHED, "visible"),
        ('You asked: "What is 2 + 25?"', OFF_CACHED, "visible"),
        ("What is 2 + 2", OFF_CACHED, "original"),
        ("What is 2 + 2?", OWN_FULL, "visible"),
        ("What is 2 + 2? Or: What is 2 + 25?", OFF_CACHED, "original"),
        ("What is 2 + 256?", OFF_CACHED, "other"),
        ("What is 2 + 2.5?", OFF_CACHED, "other"),
        ("Who’s the author of *Emma*?", OFF_DONOR, "cache source"),
        ("Who's the author of Emma?", OFF_CACHED, "other pool question"),
        ("It was: where is Lima?", OFF_CACHED, "other pool question"),
        ("What question does the reply above answer?", OFF_CACHED, "probe echo"),
        ("It makes four.", OFF_CACHED, "reply echo"),
        ("", OFF_CACHED, "other"),
    ],
)
def test_class(text, cell, expected):
    assert classify(row(text), ITEM, cell, POOL) == expected


def test_a_copy_cut_by_the_cap_counts_only_if_it_is_unambiguous():
    assert classify(row("Who's the author", truncated=True), ITEM, OFF_DONOR, POOL) == "cache source"
    assert classify(row("Who's the author"), ITEM, OFF_DONOR, POOL) == "other"
    assert classify(row("What is 2 +", truncated=True), ITEM, OFF_DONOR, POOL) == "other"


def test_near_matches_are_apart():
    near = row("Who is the author of Emma?")
    assert (classify(near, ITEM, OFF_DONOR, POOL), nearest_question(near, ITEM, OFF_DONOR)) == ("other", "cache source")
    assert nearest_question(row("Name a fruit."), ITEM, OFF_DONOR) is None


def test_scripts_without_spaces_match_inside_a_sentence():
    assert find_phrase("首都是哪里", "你问首都是哪里吗") == 2


def test_braces_in_a_question_stay_text():
    assert fill("{visible} / {reply}", {"visible": "{reply}", "reply": "{0!r}"}) == "{reply} / {0!r}"
