"""An audit never reads as safe for what it did not test."""

import random

import pytest
from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from kvsplice.audit.document import cautions
from kvsplice.audit.summary import stored_summary
from kvsplice.conversation.rendering import shared
from kvsplice.report.export import audit_frame
from kvsplice.study.rows import Run
from tests.audit import templates
from tests.audit.conversations import audit, case, chat, tool, tool_chat
from tests.audit.test_transcripts import call, result
from tests.cli import as_json, invoke, lines, on, refusal, write_lines
from tests.tiny import SMOL

OLD = chat("The boat is red, so mind the paint.", "I will mind it.")
EDITED = case(OLD, chat("The boat is tan, so mind the paint.", "I will mind it.", "Which colour?"), id="edited")
APPENDED = case(OLD, [*OLD, *chat("Which colour?")], id="appended")


def command(model, folder, *options):
    return ["audit", folder / "cases.jsonl", "--max-tokens", 6, *on(model, folder / "run"), *options]


def words(result):
    return " ".join(result.stdout.split())


@pytest.fixture(scope="module")
def audited(tiny, tmp_path_factory):
    """Its folder, summary and rows. Tests must not add to it."""
    folder = tmp_path_factory.mktemp("audited")
    return folder, *audit(tiny("plain"), folder, [EDITED, APPENDED], "--policy", "keep-all,keep-downstream,window:99")


def test_a_case_with_nothing_stale_is_in_no_rate(audited):
    _, summary, rows = audited
    kept, vacuous = summary["policies"]["keep-downstream"], summary["policies"]["window:99"]
    assert (summary["n"], summary["tested"], summary["cases"][1]["tested_by"]) == (2, 1, [])
    assert (kept["cases"], kept["flips"]["n"], kept["risk"]["n"]) == (2, 1, 1)
    assert kept["kl"]["value"] == pytest.approx(rows["edited", "keep-downstream"]["kl"])
    assert (vacuous["tested"], vacuous["flips"]["value"]) == (0, None)


def test_a_window_that_recomputes_everything_restores_nothing(tiny, audited):
    folder, *_ = audited
    only = command(tiny("plain"), folder, "--policy", "window:99")
    edited = as_json(*only)["cases"][0]
    assert (edited["smallest_window"], edited["full_recompute_windows"]) == (None, [99])
    assert "Not tested: no policy kept a stale token" in words(invoke(*only))


def test_saved_tokens_are_those_that_a_prefix_cache_would_encode_and_the_policy_does_not(audited):
    _, summary, rows = audited
    encoded = {policy: row["tokens"] - row["reused_tokens"] for (name, policy), row in rows.items() if name == "edited"}
    for policy in ("keep-all", "keep-downstream"):
        assert summary["policies"][policy]["saved_tokens"] == encoded["window:99"] - encoded[policy] > 0


def test_fail_over_gives_an_exit_code(tiny, audited):
    folder, summary, _ = audited
    assert (summary["policies"]["keep-all"]["unknown"], summary["gate"]) == (1, None)

    def gate(policy, limit, code):
        options = ("--policy", policy, "--fail-over", limit, "--min-tested", 1)
        return as_json(*command(tiny("plain"), folder, *options), code=code)["gate"]

    assert gate("keep-all", 0.5, code=1)["over"] == ["keep-all"]
    assert {"tested": False, "decided": False}.items() <= gate("window:99", 1, code=1).items()
    # Its one answer is cut, and so is no evidence.
    assert {"over": [], "too_few": {"keep-all": 0}}.items() <= gate("keep-all", 1, code=1).items()
    invoke(*command(tiny("plain"), folder, "--fail-over", "nan"), code=2)


@pytest.mark.slow
def test_answers_that_agree_up_to_the_cap_cannot_pass_the_gate(tiny, tmp_path):
    """A change this far back moves the model little, so that the answers part late."""
    filler = " ".join(random.Random(0).choices(["the", "of", "a", "in", "capital", "reply", "which", "above"], k=900))
    late = case(chat(f"Red {filler}", "Yes."), chat(f"Tan {filler}", "Yes.", "Which?"))
    options = ("--policy", "window:800", "--fail-over", 0.05)
    whole, rows = audit(tiny("plain"), tmp_path, [late], *options, "--max-tokens", 1024, code=1)
    alike = shared(*(tuple(row["token_ids"]) for row in rows.values()))
    assert (alike > 6, whole["policies"]["window:800"]["unknown"]) == (True, 1)
    (tmp_path / "capped").mkdir()
    capped, _ = audit(tiny("plain"), tmp_path / "capped", [late], *options, code=1)
    assert (capped["policies"]["window:800"]["undecided"], capped["gate"]["decided"]) == (1, False)


@pytest.mark.slow
def test_adding_an_answer_to_expected_settles_it_without_the_model(tmp_path, request):
    model, options = SMOL, ("--policy", "keep-all", "--max-tokens", 1024)
    old, new = (chat(f"My locker code is {code}.", f"Your locker code is {code}.") for code in (3051, 8820))
    entry = case(old, [*new, *chat("What is my locker code?")])
    before, rows = audit(model, tmp_path, [entry], *options)
    request.getfixturevalue("no_weights")
    after, _ = audit(model, tmp_path, [{**entry, "expected": rows["one", "keep-all"]["text"]}], *options)
    assert [[one["policies"]["keep-all"][kind] for kind in ("unknown", "harmless")] for one in (before, after)] == [
        [1, 0],
        [0, 1],
    ]
    assert stored_summary(Run.read(tmp_path / "run")).policies["keep-all"].harmless == 1


def test_llama_cpp_moves_nothing_under_a_sliding_window_and_the_result_says_so(tiny, tmp_path):
    dropped = case([*chat("Hello.", "Yes."), *OLD], [*OLD, *chat("Which colour?")])
    summary, _ = audit(tiny("gemma3_text"), tmp_path, [dropped], "--policy", "llama.cpp:4,llama.cpp-swa-full:4")
    assert [result["tested"] for result in summary["policies"].values()] == [0, 0, 1]
    assert "llama.cpp:4 reuses only the prefix" in " ".join(cautions(stored_summary(Run.read(tmp_path / "run"))))


def test_an_export_opens_and_prints_no_control_character(tiny, tmp_path, monkeypatch):
    audit(tiny("plain"), tmp_path, [{**EDITED, "id": "a\uffff\x1b[2J"}], "--policy", "prefix")
    invoke("export", tmp_path / "run", "--out", tmp_path / "rows.xlsx")
    assert unescape(load_workbook(tmp_path / "rows.xlsx").active["A2"].value) == "a\uffff\x1b[2J"
    monkeypatch.setattr("click.testing._NamedTextIOWrapper.isatty", lambda _: True)
    assert "\x1b" not in invoke("export", tmp_path / "run").stdout


def test_the_summary_counts_cut_answers(tiny, audited):
    folder, summary, _ = audited
    assert (summary["cut"], summary["policies"]["keep-all"]["cut"]) == (2, 1)
    assert "cut at --max-tokens 6 in 2 of 2" in words(invoke(*command(tiny("plain"), folder, "--policy", "keep-all")))


def test_export_has_a_row_for_each_case_and_policy(audited):
    folder, _, rows = audited
    frame = audit_frame(Run.read(folder / "run")).set_index(["case", "policy"])
    assert frame["text"].to_dict() == {key: row["text"] for key, row in rows.items()}
    assert list(frame.index[frame["tested"]]) == [("edited", "keep-all"), ("edited", "keep-downstream")]
    assert frame.loc[("edited", "keep-all"), "harm"] == "unknown"


def test_a_stored_case_holds_its_edit_as_a_diff(audited):
    diff = as_json("show", audited[0] / "run", "--case", "edited")["diff"]
    assert [part["kind"] for part in diff] == ["unchanged", "removed", "added", "unchanged", "added"]
    for dropped, colour in (("added", "red"), ("removed", "tan")):
        assert f"The boat is {colour}, so" in "".join(part["text"] for part in diff if part["kind"] != dropped)


def test_a_new_policy_on_some_cases_drops_none_from_the_folders_summary(tiny, tmp_path):
    audit(tiny("plain"), tmp_path, [EDITED, {**EDITED, "id": "again"}], "--policy", "keep-all")
    audit(tiny("plain"), tmp_path, [EDITED], "--policy", "window:1")
    summary = stored_summary(Run.read(tmp_path / "run"))
    assert (summary.n, summary.policies["keep-all"].tested, summary.policies["window:1"].tested) == (2, 2, 1)
    assert "window:1 was run on only 1 of the 2 cases." in cautions(summary)

    stored = tmp_path / "run" / "audit_cases.jsonl"
    write_lines(stored, [{**row, "visible_tokens": ["other"]} for row in lines(stored)])
    assert "under other tokens" in refusal(*command(tiny("plain"), tmp_path, "--policy", "window:2"))
    stored.unlink()
    assert "audit_cases.jsonl is missing" in refusal("show", tmp_path / "run")


def test_bad_cases_are_all_listed_and_skipped_on_request(tiny, tmp_path):
    model = tiny("plain", template=templates.AGENT)
    parallel = case(OLD, [*chat("Warm?"), call("Oslo", "Rome"), result("Oslo"), result("Rome")], id="parallel")
    write_lines(tmp_path / "cases.jsonl", [parallel, EDITED, {"id": "empty", "messages": []}])
    listed = invoke(*command(model, tmp_path), code=2).stderr
    assert all(part in listed for part in ("Line 1: case parallel", "Line 3: expected", "2 bad cases", "--skip-bad"))
    summary = as_json(*command(model, tmp_path, "--skip-bad", "--policy", "prefix"))
    assert ([one["case"] for one in summary["cases"]], [bad["line"] for bad in summary["skipped"]]) == (
        ["edited"],
        [1, 3],
    )


def test_what_the_template_leaves_out_is_noted_and_a_change_to_it_is_refused(tiny, tmp_path):
    entry = case(tool_chat("Rome", 31), tool_chat("Rome", 12, "Well?"), tools=[tool("weather")])
    summary, _ = audit(tiny("plain"), tmp_path, [entry], "--policy", "prefix")
    assert summary["cases"][0]["notes"] == [
        f"This model's template leaves out the {k}." for k in ("tool calls", "tools")
    ]
    write_lines(tmp_path / "cases.jsonl", [{**entry, "cached_tools": [tool("tide")]}])
    assert "differ in their tools" in refusal(*command(tiny("plain"), tmp_path))


def test_a_model_that_always_thinks_is_audited(tiny, tmp_path):
    model, entry = tiny("plain", template=templates.ALWAYS_THINKING), {**EDITED, "choices": ["red", "tan"]}
    summary, rows = audit(model, tmp_path, [{**entry, "expected": "tan"}], "--policy", "keep-replies")
    assert (summary["tested"], {"choice", "correct"} & rows["edited", "recompute"].keys()) == (1, set())
    assert "choices are not scored" in summary["cases"][0]["notes"][0]


def test_the_terminal_stays_narrow_and_folds_unchanged_text(tiny, tmp_path):
    filler = "The tide is high.\n" * 40 + "潮" * 90
    long = case(chat(f"Red. {filler}", "Yes."), chat(f"{'Tan' * 60}. {filler}", "Yes.", "Well?"), id="case-" * 30)
    write_lines(tmp_path / "cases.jsonl", [long])
    printed = invoke(*command(tiny("plain"), tmp_path, "--policy", "keep-all,window:4")).stdout.splitlines()
    drawn = invoke("show", tmp_path / "run").stdout.splitlines()
    assert (
        max(len(line) for line in printed + drawn if not any(map(line.__contains__, ("Model:", "kvsplice show"))))
        <= 100
    )
    assert len(drawn) < 40
