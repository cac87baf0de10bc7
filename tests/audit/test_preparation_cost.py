"""Preparing a case does work in proportion to its length."""

import sys

import pytest

from kvsplice.audit.cases import Case
from kvsplice.audit.logs.edits import drop_oldest, mask_tool_results
from kvsplice.audit.preparation import PreparedCase
from kvsplice.policies.names import policies_for
from tests.audit import templates
from tests.audit.conversations import case, chat
from tests.audit.test_formats import SETTINGS
from tests.audit.test_transcripts import trip


def calls_made(work):
    """How many functions `work` calls, the template's and the built-in ones included."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def long_case(messages, edit):
    if edit is mask_tool_results:
        history = trip(*map(str, range(messages // 2 - 1)))
    else:
        history = chat(*(text for index in range(messages // 2 - 1) for text in (f"No {index}", "Yes")))
    return Case.model_validate(case(history, [*edit(history), *chat("Which?")]))


@pytest.mark.slow
@pytest.mark.parametrize("edit", [drop_oldest, mask_tool_results])
def test_ten_times_the_messages_take_about_ten_times_the_work(tiny, edit):
    model = templates.chat_of(tiny("plain", template=templates.AGENT, max_position_embeddings=32_768))

    def prepare(messages):
        prepared = PreparedCase(model, long_case(messages, edit), SETTINGS)
        prepared.vet([*policies_for(prepared.transcript.chat.checkpoint.architecture, None), "llama.cpp:8", "chunks:4"])
        assert prepared.describe().differences

    prepare(10)
    assert calls_made(lambda: prepare(500)) < 12 * calls_made(lambda: prepare(50))
