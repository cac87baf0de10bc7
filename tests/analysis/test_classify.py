"""Free answers are read as the question that they give, and never as another."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kvsplice.beds.core.cells import OFF_CACHED, OFF_DONOR, OFF_PARAPHRASE, OWN_FULL, SIX_CELLS
from kvsplice.beds.core.classify import UNDECIDED, PoolIndex, class_of, read_answer
from kvsplice.beds.core.measurement import Measurement
from kvsplice.beds.core.wordings import WHICH_Q
from kvsplice.beds.items.item import Item
from kvsplice.beds.items.pool_reader import built_in_pool
from kvsplice.beds.items.text import fill

ITEM = Item("main-000", 0, "What is 2 + 2?", "What is 2 + 25?", "Who's the author of Emma?", "It makes four.")
POOL = PoolIndex([ITEM.question, ITEM.edited_question, ITEM.donor_question, "Where is Lima?"])
SEEDED = settings(derandomize=True, max_examples=400, deadline=None, database=None)


def read(text, item=ITEM, pool=POOL, *, cut=False, rewording=False):
    row = Measurement(item="", cell="", probe="", prompt=WHICH_Q.text, text=text, truncated=cut)
    return read_answer(row, item, pool, rewording=rewording)


def classed(text, cell, item=ITEM, *, cut=False, rewording=False):
    return class_of(read(text, item, cut=cut, rewording=rewording), cell, rewording=rewording)


def pair(question, edited, reply="So."):
    return Item("main-000", 0, question, edited, "", reply)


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
        ("What is 2 + 2 in base 3?", OFF_CACHED, "other"),
        ("Who’s the author of *Emma*?", OFF_DONOR, "cache source"),
        ("Who's the author of Emma?", OFF_CACHED, "other pool question"),
        ("Who is the author of Emma?", OFF_DONOR, "other"),
        ("It was: where is Lima?", OFF_CACHED, "other pool question"),
        ("What question does the reply above answer?", OFF_CACHED, "probe echo"),
        (f"{WHICH_Q.text} What is 2 + 25?", OFF_CACHED, "visible"),
        ("It makes four.", OFF_CACHED, "reply echo"),
        ("", OFF_CACHED, "other"),
    ],
)
def test_class(text, cell, expected):
    assert classed(text, cell) == expected


CLOSE_PAIRS = [
    ("What is 7**2?", "What is 7*2?"),
    ("What is 7*2?", "What is 72?"),
    ("What is x²?", "What is x2?"),
    ("What is 5!?", "What is 5?"),
    ("What does *args do?", "What does args do?"),
    ("Define Polish.", "Define polish."),
    ("Is it 'true'?", "Is it true?"),
    ("Is it safe?", "Is it safe? Say why."),
    ("Is it safe?", "Is it not safe?"),
    ("Did Ann beat Bo?", "Did Bo beat Ann?"),
    ("if x:\n    a()\nb()", "if x:\n    a()\n    b()"),
    ("首都是哪里？", "首都不是哪里？"),
]


@pytest.mark.parametrize("rewording", [False, True])
@pytest.mark.parametrize("dress", ["{}", '"{}"', "You asked:\n{}\n"])
@pytest.mark.parametrize("questions", CLOSE_PAIRS)
def test_close_questions_are_told_apart(questions, dress, rewording):
    found = [read(dress.format(text), pair(*questions), rewording=rewording).what for text in questions]
    assert found == ["original", "edited"]


def test_a_copy_without_what_tells_two_questions_apart_is_neither():
    assert read("DEFINE POLISH", pair("Define Polish.", "Define polish."), rewording=True).what == UNDECIDED


PIECES = [
    "a",
    "A",
    "b",
    "is",
    "2",
    "3",
    " ",
    "  ",
    "\n",
    "*",
    "**",
    "_",
    "~",
    "'",
    '"',
    "`",
    "?",
    ".",
    "!",
    ">",
    "²",
    "中",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@SEEDED
@given(TEXTS, st.lists(TEXTS, min_size=4, max_size=4), TEXTS, TEXTS, st.booleans())
def test_the_copy_of_any_question_is_read_as_that_question(start, middles, end, reply, rewording):
    questions = list(dict.fromkeys(f"{start}Q{middle}{end}".strip() for middle in middles))
    own, others = [*questions[:3], "", ""][:3], questions[3:]
    item, pool = Item("main-000", 0, *own, reply), PoolIndex(questions)
    expected = dict(zip(questions, ["original", "edited", "donor", "other pool question"], strict=False))
    assert {text: read(text, item, pool, rewording=rewording).what for text in [*questions[:3], *others]} == expected


@SEEDED
@given(st.permutations(range(0, 288, 7)), st.sampled_from(["{}", "**{}**", "> “{}”", "It was: {} Thanks."]))
def test_a_dressed_copy_of_a_built_in_question_is_read_as_it(order, dress):
    questions = [built_in_pool().questions[index].question for index in order[:3]]
    item = Item("main-000", 0, *questions, f"{questions[0][:-1]}, you ask.")
    assert [read(dress.format(text.upper()), item).what for text in questions] == ["original", "edited", "donor"]


def test_a_cut_copy_counts_only_once_it_has_passed_where_the_questions_part():
    passage = "Mia lives in Oslo, and teaches at a school by the harbour. Where does she"
    item = pair(f"{passage} live now?", f"{passage} teach now?")
    for lead in ("", 'You said: "'):
        assert {classed(lead + passage[:40], cell, item, cut=True) for cell in SIX_CELLS} == {"other"}
        assert read(f"{lead}{passage} tea", item, cut=True).what == "edited"
    assert read(f"{passage} tea", item).what == "other"


def test_a_reply_that_quotes_its_question_is_an_echo():
    item = pair("Where is Rome?", "Where is Bern?", 'You ask "Where is Rome?", and it is in Italy.')
    assert [read(text, item, rewording=True).what for text in (item.reply, item.question)] == ["reply echo", "original"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("What river flows through Cairo?", "original"),
        ("The question was about the river flowing through Paris.", "edited"),
        (f"{WHICH_Q.text} What river runs through Paris?", "edited"),
        ("What river flows through Rome?", "other"),
        ("Was it the river through Cairo, or the one through Paris?", "other"),
        ("I have never been to Paris, sadly, so cannot say.", "other"),
        ("Cairo has the Nile.", "reply echo"),
    ],
)
def test_a_rewording_counts_by_what_tells_the_questions_apart(text, expected):
    item = pair("Which river flows through Cairo?", "Which river flows through Paris?", "Cairo has the Nile.")
    assert read(text, item, rewording=True).what == expected
    assert read(text, item).what not in ("original", "edited")


def test_a_rewording_that_may_be_either_question_is_neither():
    for questions, text in [
        (("Is it safe?", "Is it not safe?"), "Isn't it safe?"),
        (("Did Ann beat Bo?", "Did Bo beat Ann?"), "Has Ann beaten Bo?"),
    ]:
        assert read(text, pair(*questions), rewording=True).what == "other"


def test_a_paraphrase_means_the_original_and_is_no_copy_of_it():
    item = replace(ITEM, paraphrase="What do two twos make?")
    assert classed(item.paraphrase, OWN_FULL, item, rewording=True) == "visible"
    assert classed(item.paraphrase, OWN_FULL, item) == "other pool question"
    assert classed(item.paraphrase, OFF_PARAPHRASE, item) == "cache source"


def test_scripts_without_spaces_match_inside_a_sentence():
    assert read("你问首都是哪里？", pair("首都是哪里？", "河在哪里？")).what == "original"


def test_braces_in_a_question_stay_text():
    assert fill("{visible} / {reply}", {"visible": "{reply}", "reply": "{0!r}"}) == "{reply} / {0!r}"
