import json
import random

import pytest
from kvsplice.interventions.models.replies import ReplyFormat, Said
from trl.chat_template_utils import add_response_schema

from kvsplice.audit.cases import Case, SpeltNumber
from kvsplice.audit.logs.case_file import read_cases
from kvsplice.audit.scoring import Rubric, Written
from tests.audit.conversations import case, chat
from tests.audit.templates import real_chat

RIGHT = [
    ("-8", "We are at −8 now."),
    (SpeltNumber("7.2"), "That comes to $7.20."),
    (40, "It is 40.00 euros"),
    (SpeltNumber("3.0"), "There are 3."),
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
    assert Rubric(answers).correct(Written(text, Said(text), cut=False)) is correct


def call(arguments, name="tide"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TOOLS = [{"function": {"name": "tide", "parameters": {"properties": {"day": {"type": "integer"}}}}}]


def written(reader, text, prompt=""):
    """A text that ends in an ellipsis was cut."""
    whole = text.removesuffix("…")
    return Written(whole, reader.read(whole, prompt, TOOLS), cut=whole != text)


def outcome(reader, expected, reference, text, choices=()):
    answers = Case.model_validate(case(chat("x"), chat("y"), expected=expected)).expected
    harm, undecided = Rubric(answers, choices).judge(written(reader, text), written(reader, reference))
    return "undecided" if undecided else harm


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return ReplyFormat(real_chat("qwen3", tmp_path_factory.mktemp("qwen")))


VIGO = call('{"port": "Vigo", "day": 2}')
TIDE = {"name": "tide", "arguments": {"port": "Vigo", "day": 2}}


@pytest.mark.parametrize(
    ("expected", "reference", "text", "harm"),
    [
        (["Vigo"], "Vigo.", "Vigo.", None),
        (["Vigo"], "Vigo.", " **Vigo** ", "unknown"),
        ([], "It is Vigo.", '"It  is Vigo"', "unknown"),
        ([], "x = 1", "```python\nx = 1\n```", "unknown"),
        (["Vigo"], "Cádiz.", "Vigo", "harmless"),
        (["Vigo"], "Cádiz.", "<think>Hm.</think>\n\nVigo", "harmless"),
        (["Vigo"], "Cádiz.", "Vigo.", "unknown"),
        (["Vigo"], "Porto.", "VIGO", "unknown"),
        (["Vigo"], "Porto.", "It is not Vigo.", "unknown"),
        (["Vigo"], "Cádiz.", "It is Vigo.", "unknown"),
        (["Vigo"], "Vigo.", "It is Vigo.", "unknown"),
        (["Vigo", "It is Vigo."], "Vigo.", "It is Vigo.", "harmless"),
        (["Vigo"], f"It is Vigo. {VIGO}", f"It is Cádiz. {VIGO}", "harmful"),
        ([TIDE], f"It is Vigo. {VIGO}", f"It is Cádiz. {VIGO}", "unknown"),
        ([], call("{}") + VIGO, VIGO + call("{}"), "harmful"),
        (["Vigo"], "Vigo.", "Cádiz.", "harmful"),
        (["Vigo"], "Vigo.", "Not Vigo but Cádiz.", "unknown"),
        (["Vigo"], "Cádiz.", "Not Vigo but Cádiz.", "unknown"),
        (["Vigo"], "Vigo.", "Let me see, it…", "unknown"),
        (["Vigo"], "Porto.", "Cádiz.", "unknown"),
        ([], "Vigo.", "Cádiz.", "unknown"),
        ([], "<think>Hm.</think> Vigo", "<think>Well.</think> Vigo", None),
        (["Vigo"], "Vigo.", "<think>Vigo?</think>Cádiz.", "harmful"),
        ([], VIGO, call('{"day":2,"port":"Vigo"}'), None),
        ([], VIGO, f"Checking. {VIGO}", "unknown"),
        ([], VIGO, call('{"port": "Vigo", "day": 3}'), "harmful"),
        (["Vigo"], VIGO, call('{"port": "Vigo", "day": 3}'), "harmful"),
        ([], VIGO, call('{"port": "Vigo", "day": 2}', "wind"), "harmful"),
        ([], VIGO, VIGO + VIGO, "harmful"),
        ([], VIGO, "I cannot check.", "harmful"),
        ([], VIGO, VIGO[:40] + "…", "unknown"),
        ([], VIGO, call('{"port": Vigo}'), "unknown"),
        ([TIDE], call("{}"), VIGO, "harmless"),
        (["Vigo"], "Vigo is…", "Vigo is…", "undecided"),
        (["Vigo"], "<think>Vigo, or…", "<think>Cádiz, or…", "undecided"),
        ([], "", "", "undecided"),
    ],
)
def test_a_flip_is_harmful_harmless_or_unknown(qwen, expected, reference, text, harm):
    assert outcome(qwen, expected, reference, text, ["Vigo", "Cádiz"]) == harm


@pytest.mark.parametrize(
    ("expected", "reference", "text"),
    [
        ("No", "No, the ice will not bear you.", "Yes, it will. No crack shows."),
        ("ripe", "It is ripe.", "It is not ripe."),
        ("B", "B", "A. Take vitamin B."),
        ("45", "45", "4*5"),
        ("45", "45", "4_5"),
        ("pay", '[pay(to="Ida", amount=5)]', '[pay(to="Max", amount=700)]'),
        ("8820", "◁think▷so◁/think▷8820", "◁think▷8820? no◁/think▷3051"),
        ("4", "4", "4!"),
        ([], "3.5", "35"),
        ([], "Polish", "polish"),
        ([], "rm a b", "rm ab"),
        ([], "cd out\nrm -rf *", "cd out rm -rf *"),
        ("git add .", "git add .", "git add"),
        ("__main__", "__main__", "main"),
        ("*.tmp*", "*.tmp*", ".tmp"),
        ("b()", "b()", "    b()"),
        ([], "if a:\n    b()\n    c()", "if a:\n    b()\nc()"),
    ],
)
def test_a_flip_that_only_looks_right_is_never_harmless(qwen, expected, reference, text):
    assert outcome(qwen, expected, reference, text) in ("harmful", "unknown")


def test_no_change_of_a_character_or_of_the_order_of_calls_is_safe(qwen):
    rng, characters = random.Random(0), " \n\t.*_`\"'“”。,-0aAbé"

    def text():
        return "".join(rng.choices(characters, k=rng.randint(1, 8)))

    def changed(old):
        at = rng.randint(0, len(old))
        new = old[:at] + rng.choice(["", *characters]) + old[at + rng.randint(0, 1) :]
        return changed(old) if new == old else new

    def reply(words, values):
        return words + "".join(call(json.dumps({"port": value})) for value in values)

    for _ in range(2000):
        words, values = f"{text()}x{text()}", list(dict.fromkeys(text() for _ in range(rng.randint(0, 3))))
        others = [reply(changed(words), values)]
        others += [reply(words, [changed(values[0]), *values[1:]])] if values else []
        others += [reply(words, [*values[1:], values[0]])] if len(values) > 1 else []
        reference = reply(words, values)
        expected = rng.choice([[], [words], [reference]])
        assert outcome(qwen, expected, reference, reference) is None
        for other in others:
            assert outcome(qwen, expected, reference, other) in ("harmful", "unknown"), (reference, other)


@pytest.mark.parametrize(
    ("expected", "before", "after", "harm"),
    [(["Vigo"], "Vigo", "Cádiz", "harmful"), ([], "Vigo", "Cádiz", "unknown"), (["Vigo"], "Cádiz", "Vigo", "harmless")],
)
def test_another_likeliest_choice_is_a_flip_under_the_same_text(expected, before, after, harm):
    reference, reply = (Written("Vigo", Said("Vigo"), cut=False, choice=choice) for choice in (before, after))
    assert Rubric(expected, ["Vigo", "Cádiz"]).judge(reply, reference).harm == harm


def test_an_expected_number_keeps_its_spelling_or_is_refused(tmp_path):
    entry = case(chat("x"), chat("y"), expected="NUMBER")
    (tmp_path / "cases.jsonl").write_text(json.dumps(entry).replace('"NUMBER"', "2.50"))
    (only,) = read_cases(tmp_path / "cases.jsonl").cases
    reference, reply = (Written(text, Said(text), cut=False) for text in ("2.50", "2.5"))
    assert (only.expected, Rubric(only.expected).judge(reply, reference).harm) == (["2.50"], "harmful")
    with pytest.raises(ValueError, match="as text"):
        Case.model_validate({**entry, "expected": 2.50})


def test_what_a_trace_says_is_no_answer(qwen):
    replies = (written(qwen, text, "<think>\n") for text in ("Maybe Vigo…", "Vigo?</think>No.", "Hm</think>Vigo"))
    assert list(map(Rubric(["Vigo"]).correct, replies)) == [None, False, True]


_GEMMA_CALL = '<|tool_call>call:tide{day:2,port:<|"|>PORT<|"|>}<tool_call|>'
_CODER_CALL = (
    "<tool_call>\n<function=tide>\n<parameter=port>\nPORT\n</parameter>\n<parameter=day>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)


@pytest.mark.parametrize("declared", [False, True], ids=["chat template", "response_template"])
@pytest.mark.parametrize(
    ("name", "expected", "text"),
    [
        ("gemma4_v3", "Vigo", "<|channel>thought\nVigo?\n<channel|>PORT"),
        ("gemma4_v3", TIDE, _GEMMA_CALL),
        ("qwen3_coder", TIDE, _CODER_CALL),
    ],
)
def test_a_familys_own_trace_and_calls_are_read(tmp_path, name, expected, text, declared):
    model = real_chat(name, tmp_path)
    if declared:
        assert add_response_schema(model.checkpoint.tokenizer).response_template
    right, wrong = (text.replace("PORT", port) for port in ("Vigo", "Cádiz"))
    assert outcome(ReplyFormat(model), expected, right, wrong) == "harmful"
    assert outcome(ReplyFormat(model), expected, wrong, right) == "harmless"


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v3", "gemma4_v6"])
def test_beds_find_a_thinking_mode_without_closing_tags(tmp_path, name):
    mode = real_chat(name, tmp_path).thinking_mode
    assert (mode.open_tag, mode.close_tag) == ("<|channel>thought", "<channel|>")
