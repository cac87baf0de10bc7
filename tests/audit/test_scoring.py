import pytest

from kvsplice.audit.cases import Case
from kvsplice.audit.scoring import Reply, Rubric
from tests.audit.conversations import case, chat

RIGHT = [
    ("-8", "We are at −8 now."),
    (7.20, "That comes to $7.20."),
    (7.20, "About 7.2"),
    (40, "It is 40.00 euros"),
    (3.0, "There are 3."),
    (25000, "Some 25,000 fans"),
    ("8", "Gate B-8, floor two"),
    ("A", "The answer is A."),
    ("A", "A) the heron"),
    ("A", "**A** is right"),
    ("A", "a"),
    ("C", "Write it in C."),
    ("F#", "Use F#, please"),
    ("кот", "Это Кот."),
    ("東京", "首都は東京です"),
    ("서울", "수도는 서울입니다"),
    ("north gate", "Take the **North  Gate**!"),
    ({"name": "tide", "arguments": {"port": "Vigo", "day": 2}}, '{"name":"tide","parameters":{"day":2,"port":"Vigo"}}'),
]
WRONG = [
    ("8", "We are at -8 now."),
    ("8", "You owe −$8"),
    ("-8", "Rooms 3-8"),
    ("2", "Add 2/3 of a cup."),
    ("3", "Add 2/3 of a cup."),
    ("5", "It is .5 or 5.5"),
    ("25", "Some 25,000 fans"),
    ("3.10", "Python 3.1"),
    ("F", "Use F#"),
    ("C", "Modern C++ is best"),
    ("A", "That is a heron, hence B."),
    ("A", "A heron, hence B."),
    ("I", "I'd say II"),
    ("кот", "Который час?"),
    ("caf", "Le café"),
    ("कम", "कमी"),
    ({"name": "tide", "arguments": {"port": "Vigo"}}, '{"name": "tide", "arguments": {"port": "Vigo", "day": 2}}'),
]


@pytest.mark.parametrize(
    ("expected", "text", "correct"), [(*pair, True) for pair in RIGHT] + [(*pair, False) for pair in WRONG]
)
def test_an_expected_answer_counts_only_as_a_whole(expected, text, correct):
    answers = Case.model_validate(case(chat("x"), chat("y"), expected=expected)).expected
    assert Rubric(answers).correct(Reply(text, cut=False)) is correct


def call(arguments, name="tide"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def reply(text):
    return Reply(text.removesuffix("…"), cut=text.endswith("…"))


VIGO = call('{"port": "Vigo", "day": 2}')


@pytest.mark.parametrize(
    ("expected", "reference", "text", "harm"),
    [
        (["Vigo"], "Vigo.", "Vigo.", None),
        (["Vigo"], "Vigo.", "It is Vigo.", "harmless"),
        (["Vigo"], "Cádiz.", "Vigo.", "harmless"),
        (["Vigo"], "Vigo.", "Cádiz.", "harmful"),
        (["Vigo"], "Vigo.", "Not Vigo but Cádiz.", "unknown"),
        (["Vigo"], "Vigo.", "Let me see, it…", "unknown"),
        (["Vigo"], "Porto.", "Cádiz.", "unknown"),
        ([], "Vigo.", "Cádiz.", "unknown"),
        ([], "<think>Hm.</think> Vigo", "<think>Well.</think> Vigo", "harmless"),
        (["Vigo"], "Vigo.", "<think>Vigo?</think>Cádiz.", "harmful"),
        ([], VIGO, call('{"day":2,"port":"Vigo"}'), None),
        ([], VIGO, f"Checking. {VIGO}", "harmless"),
        ([], VIGO, call('{"port": "Vigo", "day": 3}'), "harmful"),
        (["Vigo"], VIGO, call('{"port": "Vigo", "day": 3}'), "harmful"),
        ([], VIGO, call('{"port": "Vigo", "day": 2}', "wind"), "harmful"),
        ([], VIGO, VIGO + VIGO, "harmful"),
        ([], VIGO, "I cannot check.", "harmful"),
        ([], VIGO, VIGO[:40] + "…", "unknown"),
        ([VIGO], call("{}"), VIGO, "harmless"),
    ],
)
def test_a_flip_is_harmful_harmless_or_unknown(expected, reference, text, harm):
    assert Rubric(expected, ["Vigo", "Cádiz"]).harm(reply(text), reply(reference)) == harm


def test_what_a_trace_says_is_no_answer():
    rubric = Rubric(["Vigo"], opens_trace=True)
    assert [rubric.correct(reply(text)) for text in ("Maybe Vigo…", "Vigo?</think>No.", "Hm</think>Vigo")] == [
        None,
        False,
        True,
    ]
