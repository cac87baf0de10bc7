"""The built-in suite: its cases, and the comparison of policies on it."""

import json
import shutil
from collections import Counter

import pytest
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.prereg.comparison import read_comparison_plan
from scipy.stats import binomtest

from kvsplice.audit.suite.cases import suite_cases, suite_digest
from kvsplice.audit.summary import stored_summary
from kvsplice.policies.serving import serve
from kvsplice.store.model import ModelFolder
from tests.cli import ROOT, as_json, invoke, lines, on, refusal, write_lines
from tests.tiny import SMOL

STORED = ROOT / "results" / "suite-smollm3-3b"


def test_the_cases_are_the_registered_ones_and_balanced():
    cases = suite_cases().cases
    assert suite_digest(case.digest for case in cases) == read_comparison_plan().cases
    changing = Counter((case.suite.kind, case.expected != [case.suite.old_answer]) for case in cases)
    assert changing == {(kind, changes): 16 if changes else 4 for kind, changes in changing}
    assert len(changing) == 8


@pytest.mark.slow
def test_each_has_its_length_and_its_control_is_its_old_text():
    chat = Chat(open_checkpoint(SMOL), "as-generated")
    transcripts = {case.id: case.transcript(chat) for case in suite_cases().cases}
    for name, transcript in transcripts.items():
        assert 300 <= len(transcript.visible) <= 800
        if name.endswith("forward"):
            assert serve("keep-all", transcript).state.ids == transcripts[name.replace("forward", "back")].visible


@pytest.mark.slow
def test_it_runs_resumes_and_says_when_it_departs_from_its_entry(tiny, tmp_path):
    words = ["audit", "suite", "--policy", "note", *on(tiny("plain", max_position_embeddings=4096), tmp_path)]
    summary = as_json(*words)
    assert [*summary["policies"]] == ["recompute", "prefix", "keep-all", "note"]
    assert summary["comparison"]["departures"] == ["its policies are not the registered ones"]
    assert summary["comparison"]["overall"]["cases"] == 80
    assert "This is exploratory" in " ".join(invoke(*words).stdout.split())
    invoke("prereg", "verify", tmp_path, code=1)
    assert "cannot go with the suite" in refusal(*words, "--fail-over", 0)


def comparison_in(folder):
    return stored_summary(ModelFolder.read(folder)).comparison


def test_the_stored_comparison_follows_from_its_rows_by_hand():
    cases = {row["case"]: row for row in lines(STORED / "audit_cases.jsonl")}
    rows = {(row["case"], row["policy"]): row for row in lines(STORED / "audit.jsonl")}

    def choice(name, policy):
        scores = rows[name, policy]["choice_log_probs"]
        return max(scores, key=scores.get) if len(set(scores.values())) == 2 else None

    counted = [
        name
        for name, case in cases.items()
        if choice(name, "keep-all") == case["suite"]["old_answer"] and [choice(name, "recompute")] == case["expected"]
    ]
    comparison = comparison_in(STORED)
    assert (comparison.overall.counted, comparison.departures) == (len(counted), [])
    for policy, standing in comparison.overall.policies.items():
        right = [[choice(name, policy)] == cases[name]["expected"] for name in counted if not name.endswith("aside")]
        assert (standing.follows_edit.count, standing.follows_edit.n) == (sum(right), len(right))
        assert standing.follows_edit.exact_lo <= binomtest(sum(right), len(right)).proportion_ci().low + 1e-9
        own = [(rows[name, policy], len(cases[name]["visible_tokens"])) for name in counted]
        spent = [(row["tokens"] - row["reused_tokens"] + row.get("choosing_tokens", 0)) / length for row, length in own]
        assert standing.computation.value == pytest.approx(sum(spent) / len(spent))
    invoke("prereg", "verify", STORED)


@pytest.mark.parametrize(
    ("right", "failing_controls", "advised"),
    [
        ((), 0, "NONE-SUFFICES"),
        (("window:64", "cacheblend:50"), 0, "window:64"),
        (("window:64", "keep-downstream"), 0, "keep-downstream"),
        (("window:64",), 6, "TOO-FEW-CASES"),
    ],
)
def test_the_cheapest_policy_that_is_right_is_advised(tmp_path, right, failing_controls, advised):
    folder = shutil.copytree(STORED, tmp_path / "run")
    cases, rows = {row["case"]: row for row in lines(folder / "audit_cases.jsonl")}, lines(folder / "audit.jsonl")
    scenarios = sorted({case["conversation"] for case in cases.values() if case["suite"]["kind"] == "tool"})
    for row in rows:
        case = cases[row["case"]]
        is_new = (
            row["policy"] in ("recompute", "prefix", *right) or case["conversation"] in scenarios[:failing_controls]
        )
        answer = case["expected"][0] if is_new else case["suite"]["old_answer"]
        # alone:0 always ties, which is never right.
        row["choice_log_probs"] = {
            choice: -1 - (choice != answer and row["policy"] != "alone:0") for choice in row["choice_log_probs"]
        }
    write_lines(folder / "audit.jsonl", rows)
    assert comparison_in(folder).kinds["tool"].try_first == advised


def test_its_report_has_the_table_and_the_figure_and_says_when_it_is_a_part(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    first = json.loads((folder / "audit.jsonl").read_text().partition("\n")[0])["case"]
    write_lines(folder / "audit.jsonl", [row for row in lines(folder / "audit.jsonl") if row["case"] != first])
    invoke("report", folder, "--out", tmp_path / "report.html", "--figures")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Right answers against computation", "79 of 80", "it lacks some of the"))
    assert [*tmp_path.glob("**/comparison.png")]
