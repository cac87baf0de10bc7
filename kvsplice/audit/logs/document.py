"""What an audit read from its file, and what it passed over."""

from __future__ import annotations

from kvsplice.audit.logs.case_file import CaseFile
from kvsplice.documents.formats import counted, listed


def what_was_read(file: CaseFile) -> str:
    cases, conversations = counted(len(file.cases), "case"), counted(file.conversations, "conversation")
    requests = f"{counted(file.requests, 'request')} in " if file.requests else ""
    read = f"Read {requests}{conversations}, for {cases}." if file.conversations else f"Read {cases}."
    passed = [counted(count, kind) for kind, count in file.passed_over.most_common()]
    return f"{read} Passed over, as no chat requests: {listed(passed)}." if passed else read
