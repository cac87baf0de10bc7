"""Committed audits open whole and resume, and the manual's tables follow from them."""

import shutil

import pytest

from kvsplice.audit.cases import EXAMPLES
from kvsplice.audit.reading.case_file import read_cases
from kvsplice.audit.records import Records
from kvsplice.audit.summary import stored_summary
from kvsplice.store.run import Run
from tests.cli import ROOT, lines, write_lines

REFERENCE, FIRST_FORMAT = ROOT / "results" / "smollm2-1.7b", ROOT / "tests" / "formats" / "1"


@pytest.mark.parametrize("folder", [FIRST_FORMAT, REFERENCE], ids=lambda path: path.name)
def test_every_stored_case_is_summarised_and_every_stored_field_is_kept(folder):
    assert stored_summary(Run.read(folder)).n == len(lines(folder / "audit_cases.jsonl"))
    for stored, row in zip(lines(folder / "audit.jsonl"), Records(folder).answers.values(), strict=True):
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
