"""Committed audits open whole, and the manual's table follows from one."""

import pytest

from kvsplice.audit.summary import stored_summary
from kvsplice.render.audit_tables import audit_tables
from kvsplice.render.tables import as_markdown
from kvsplice.store.run import Run
from tests.cli import ROOT, lines

REFERENCE = ROOT / "results" / "smollm2-1.7b"


@pytest.mark.parametrize("folder", [ROOT / "tests" / "formats" / "1", REFERENCE], ids=lambda path: path.name)
def test_every_stored_case_is_summarised(folder):
    assert stored_summary(Run.read(folder))["n"] == len(lines(folder / "audit_cases.jsonl"))


def test_the_manuals_table_follows_from_the_reference_run():
    assert as_markdown(audit_tables(stored_summary(Run.read(REFERENCE)))[0]) in (ROOT / "docs" / "audit.md").read_text()
