"""Committed audits open whole and resume, and the manual's tables follow from them."""

import shutil

import pytest

from kvsplice.audit.cases import EXAMPLES
from kvsplice.audit.logs.case_file import read_cases
from kvsplice.audit.preparation import Earlier, PreparedCase
from kvsplice.audit.rows import AuditRows
from kvsplice.audit.summary import stored_summary
from kvsplice.study.rows import Run
from tests.audit import templates
from tests.cli import ROOT, lines, refusal, write_lines
from tests.tiny import SMOL

REFERENCE, FIRST_FORMAT = ROOT / "results" / "smollm2-1.7b", ROOT / "tests" / "formats" / "1"
EXAMPLE = ROOT / "results" / "audit-example"


@pytest.mark.parametrize("folder", [FIRST_FORMAT, REFERENCE], ids=lambda path: path.name)
def test_every_stored_case_is_summarised_and_every_stored_field_is_kept(folder):
    assert stored_summary(Run.read(folder)).n == len(lines(folder / "audit_cases.jsonl"))
    for stored, row in zip(lines(folder / "audit.jsonl"), AuditRows(Run.read(folder)).answers.values(), strict=True):
        assert stored.items() <= row.model_dump(mode="json").items()


def test_the_examples_are_still_the_cases_that_the_reference_run_holds():
    stored = {row["case"]: row["digest"] for row in lines(REFERENCE / "audit_cases.jsonl")}
    assert {case.id: case.digest for case in read_cases(EXAMPLES).cases} == stored


def test_a_stored_score_that_was_wrong_is_corrected_from_its_text(tmp_path):
    folder = shutil.copytree(FIRST_FORMAT, tmp_path / "run")
    write_lines(folder / "audit_cases.jsonl", [{**lines(folder / "audit_cases.jsonl")[0], "expected": ["6"]}])
    rows = [{**row, "text": "It is -6.", "correct": True} for row in lines(folder / "audit.jsonl")]
    write_lines(folder / "audit.jsonl", rows)
    assert stored_summary(Run.read(folder)).policies["recompute"].correct.count == 0


@pytest.mark.parametrize("command", ["show", "export"])
@pytest.mark.parametrize("lost", ["audit_cases.jsonl", "audit.jsonl"])
def test_a_missing_file_is_named_in_one_line(tmp_path, command, lost):
    folder = shutil.copytree(EXAMPLE, tmp_path / "run")
    (folder / lost).unlink()
    assert f"{lost} is missing" in refusal(command, folder)


def test_the_manuals_log_still_gives_the_stored_prompts_and_stale_tokens():
    chat, records = templates.chat_of(SMOL), AuditRows(Run.read(EXAMPLE))
    cases = read_cases(EXAMPLE / "requests.jsonl").cases
    assert len(cases) == len(records.cases)
    earlier = None
    for case in cases:
        prepared, stored = PreparedCase(chat, case, Run.read(EXAMPLE).manifest.audit), records.cases[case.id]
        assert prepared.describe(stored.lineage).model_copy(update={"source": stored.source}) == stored
        earlier = Earlier(prepared.transcript, prepared.served(records.policies, earlier))
        for policy, served in earlier.served.items():
            assert served.stale == records.answers[case.id, policy].stale
