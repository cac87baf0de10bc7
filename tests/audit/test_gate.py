"""The gate of a simulated audit asks for evidence, and a user's judge settles its flips."""

import re
import shutil

import pytest

import kvsplice
from kvsplice.audit.judge import JudgedAnswer
from kvsplice.audit.summary import stored_summary
from kvsplice.report.export import audit_frame
from kvsplice.study.rows import Run
from tests.audit.conversations import audit, case, chat
from tests.cli import ROOT, as_json, invoke, lines, on, write_lines
from tests.tiny import SMOL

EXAMPLE = ROOT / "results" / "audit-example"


@pytest.fixture
def stored(tmp_path, no_weights):
    """The command that rereads the manual's audit, in which each tested policy has one harmful flip in nine."""
    folder = shutil.copytree(EXAMPLE, tmp_path / "run")
    return "audit", folder / "requests.jsonl", *on(SMOL, folder)


def test_each_policy_that_could_be_stale_needs_enough_tests(stored):
    def too_few(policies, *options, code):
        return as_json(*stored, "--policy", policies, "--fail-over", 0.5, *options, code=code)["gate"]["too_few"]

    assert too_few("prefix,llama.cpp:16", code=1) == {"llama.cpp:16": 9}
    assert too_few("prefix,llama.cpp:16", "--min-tested", 9, code=0) == {}
    assert too_few("llama.cpp:16,llama.cpp:256", "--min-tested", 9, code=1) == {"llama.cpp:256": 0}
    assert "needs --fail-over" in invoke(*stored, "--min-tested", 9, code=2).stderr


def test_a_skipped_case_counts_as_a_risk(stored):
    write_lines(stored[1], [*lines(stored[1]), {"messages": "?"}])
    options = ("--policy", "llama.cpp:16", "--min-tested", 9, "--skip-bad", "--fail-over")
    assert as_json(*stored, *options, 0.19, code=1)["gate"]["over"] == ["llama.cpp:16"]
    assert as_json(*stored, *options, 0.2)["gate"]["skipped"] == 1


def test_the_default_policies_are_those_that_servers_run(stored):
    assert list(as_json(*stored)["policies"]) == ["recompute", "prefix", "llama.cpp:16", "llama.cpp:256", "chunks:16"]


def test_a_judge_settles_stored_answers_for_every_later_reader(stored, tmp_path):
    (tmp_path / "mine.py").write_text("def lenient(case, answer, reference):\n    return case.id == 'requests-9'\n")
    gate = ("--policy", "llama.cpp:16", "--min-tested", 9, "--fail-over", 0)
    invoke(*stored, *gate, code=1)
    assert "judge settled: 1" in invoke(*stored, *gate, "--judge", f"{tmp_path / 'mine.py'}:lenient").stdout
    (tmp_path / "mine.py").unlink()
    invoke("merge", tmp_path / "run", "--out", tmp_path / "merged")
    run = Run.read(tmp_path / "merged")
    policies = stored_summary(run).policies
    assert (policies["llama.cpp:16"].harmless, policies["chunks:16"].harmful) == (1, 1)
    assert list(audit_frame(run)["judged_by"].dropna()) == ["mine.py:lenient"]


def test_a_flip_that_was_stored_as_harmless_is_judged_by_todays_rules(stored, tmp_path):
    def dressed(row):
        text = f"**{row['text']}**"
        return {**row, "text": text, "said": {"answer": text}, "differs": True, "harm": "harmless"}

    answers = tmp_path / "run" / "audit.jsonl"
    rows = lines(answers)
    write_lines(
        answers, [dressed(row) if (row["case"], row["policy"]) == ("requests-4", "chunks:16") else row for row in rows]
    )
    result = stored_summary(Run.read(tmp_path / "run")).policies["chunks:16"]
    assert (result.harmless, result.unknown) == (0, 1)
    invoke(*stored)
    assert "harmless" not in answers.read_text()


def test_a_request_that_only_adds_to_a_stale_cache_counts_only_for_a_bad_flip(tiny, tmp_path):
    turns = [text for mark in "12345" for text in (f"{mark} is of a capital{mark}", f"{mark} Yes, the largest{mark}")]
    log = [{"messages": chat(*turns[start:end])} for start, end in ((0, 3), (2, 5), (2, 7), (2, 9))]
    summary, rows = audit(tiny("plain"), tmp_path, log, "--policy", "llama.cpp:4")
    own = [rows[f"cases-{number}", "llama.cpp:4"] for number in (2, 3, 4)]
    assert [(row["stale_tokens"] > 0, row.get("inherited", False)) for row in own] == [
        (True, False),
        *[(True, True)] * 2,
    ]
    assert summary["policies"]["llama.cpp:4"]["tested"] == 1 + sum("harm" in row for row in own[1:])


@pytest.mark.slow
def test_python_takes_a_judge_and_a_least_number_of_tests():
    def judge(case, answer, reference):
        asked.append((case.visible[-1]["content"], "3051" in answer.text, "8820" in reference.text))
        return True

    old, new = (chat(f"My locker code is {code}.", f"Your locker code is {code}.") for code in (3051, 8820))
    asked, entry = [], case(old, [*new, *chat("What is my locker code?")])
    options = {"policies": "keep-all", "fail_over": 0, "min_tested": 1, "judge": judge}
    result = kvsplice.run_audit([entry], kvsplice.load(SMOL, dtype="float32"), **options)
    assert asked == [("What is my locker code?", True, True)]
    assert (result["gate"]["passed"], result["answers"][-1]["judged_by"]) == (True, "judge")


def test_the_manuals_judge_accepts_another_case_and_nothing_else():
    code, names = re.search(r"```python\n(def .*?)```", (ROOT / "docs/audit.md").read_text(), re.DOTALL)[1], {}
    exec(code, names)
    answers = [
        JudgedAnswer("VIGO", [], None),
        JudgedAnswer("Vigo.", [], None),
        JudgedAnswer("Vigo", [("pay", {})], None),
    ]
    assert [names["same_but_for_case"](None, one, JudgedAnswer("Vigo", [], None)) for one in answers] == [
        True,
        None,
        False,
    ]
