import json

import pytest

from kvsplice.audit.cases import EXAMPLES
from kvsplice.audit.logs.case_file import read_cases
from tests.audit.conversations import audit, case, chat, tool_chat
from tests.cli import as_json, invoke, on, refusal, write_lines
from tests.tiny import SMOL

GOOD = case(
    chat("My code is red, so keep it safe.", "Noted."), chat("My code is blue, so keep it safe.", "Noted.", "Well?")
)
OTHER = {**GOOD, "id": "two"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "one JSON object"),
        (GOOD, "already used on line 1"),
        ({"id": 2, "cached": GOOD["cached"]}, "visible: Field required"),
        ({**OTHER, "visible": GOOD["cached"]}, "must end in a user or tool turn"),
        ({**OTHER, "cached": [{"role": "bot", "content": "x"}]}, "cached.0: its role is 'bot'"),
        ({**OTHER, "cached": [{"role": "user", "text": "x"}]}, "needs content"),
        ({**OTHER, "cached": [{"role": "user", "content": [{"type": "image_url"}]}]}, "type 'image_url'"),
        ({**OTHER, "choices": [1, 10]}, "'1' starts '10'"),
        ({**OTHER, "expected_answer": "a"}, "did you mean 'expected'"),
        ({**OTHER, "choices": ["a", "b"], "expected": "c"}, "not among the choices"),
        ({**OTHER, "visible": chat("A " * 5000)}, "context holds 4,096"),
        ({**OTHER, "visible": chat("A " * 600_000)}, "limit of 32,768 tokens"),
        ({**OTHER, "visible": chat(*"A" * 501)}, "at most 500"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_before_the_model_loads(tiny, tmp_path, no_weights, line, cause):
    (tmp_path / "cases.jsonl").write_text(
        f"{json.dumps(GOOD)}\n\n{line if isinstance(line, str) else json.dumps(line)}"
    )
    error = refusal("audit", tmp_path / "cases.jsonl", *on(tiny("plain"), tmp_path / "run"))
    assert "line 3" in error
    assert cause in error


@pytest.mark.slow
def test_an_edit_that_the_template_hides_is_refused_even_beside_one_that_it_shows(tiny, tmp_path, no_weights):
    for result in (31, 12):
        file = write_lines(tmp_path / "cases.jsonl", [case(tool_chat("Rome", 31), tool_chat("Oslo", result, "Well?"))])
        assert "cached.1.tool_calls" in refusal("audit", file, *on(SMOL, tmp_path / "run"))
        assert as_json("audit", file, *on(tiny("qwen3"), tmp_path / "run"), "--dry-run")["jobs"] > 0
    thinking = chat("Why?", "<think>Hm.</think>So.", "And?", "No.")
    write_lines(file, [case(thinking, chat("Why?", "<think>Ah.</think>So.", "And?", "No.", "Well?"))])
    assert "renders them alike" in refusal("audit", file, *on(tiny("qwen3"), tmp_path / "run"))


def test_logged_forms_read_like_clean_ones(tmp_path):
    parts = [
        {"role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}], "tool_calls": []}
        for m in GOOD["cached"]
    ]
    (tmp_path / "logged.jsonl").write_text(
        "\ufeff\r\n" + json.dumps({**GOOD, "cached": parts, "expected": 7, "metadata": 1}) + "\r\n"
    )
    clean = write_lines(tmp_path / "clean.jsonl", [{**GOOD, "expected": ["7"]}])
    assert read_cases(tmp_path / "logged.jsonl").cases == read_cases(clean).cases != []


@pytest.mark.parametrize("preface", ["```json\n", "# cases\r\n\r\n// two\n"])
def test_a_document_after_a_fence_or_comment_is_one_mistake_and_no_line_of_it_is_a_case(tmp_path, preface):
    (tmp_path / "cases.json").write_text(f"{preface}[\n{json.dumps(GOOD)},\n{json.dumps(OTHER)}\n]\n")
    assert "line 1: not valid JSON" in refusal("audit", tmp_path / "cases.json", "--skip-bad")


def test_an_audit_resumes_and_never_mixes(tiny, tmp_path):
    _, before = audit(tiny("plain"), tmp_path, [GOOD], "--policy", "keep-downstream")
    summary, after = audit(
        tiny("plain"), tmp_path, [GOOD, OTHER], "--policy", "keep-downstream", "--policy", "window:99"
    )
    assert (len(after), before.items() <= after.items()) == (6, True)
    assert summary["cases"][0]["smallest_window"] == (None if after["one", "keep-downstream"]["differs"] else 0)
    assert summary["policies"]["recompute"]["flips"]["exact_hi"] == pytest.approx(1 - 0.025**0.5)

    command = ["audit", tmp_path / "cases.jsonl", "--max-tokens", 6, *on(tiny("plain"), tmp_path / "run")]
    assert "does not observe any server" in invoke(*command).stdout
    assert "⟦" in invoke("show", tmp_path / "run").stdout
    assert "--moved-keys rotate" in refusal(*command, "--moved-keys", "keep")
    assert "Unknown policy" in refusal(*command, "--policy", "window")
    write_lines(tmp_path / "cases.jsonl", [{**GOOD, "choices": ["red", "blue"]}])
    assert "another case with the id 'one'" in refusal(*command)


def test_the_examples_run_under_the_default_models_template(tmp_path, no_weights):
    assert len(read_cases(EXAMPLES).cases) == 30
    assert as_json("audit", "examples", *on(SMOL, tmp_path), "--dry-run")["encoded_tokens"] > 3000
