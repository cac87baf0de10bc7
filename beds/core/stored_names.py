"""The names under which custom cells and probes are stored, which follow from what they measure."""

from __future__ import annotations

import hashlib
import re
from dataclasses import replace
from typing import TypeVar

from kvsplice.beds.core.cells import SIX_CELLS, Cell, RefreshedCell, StaleQuestionCell
from kvsplice.beds.core.probes import Answers, Choice, FreeText, Probe
from kvsplice.beds.core.python_cells import PythonCell
from kvsplice.beds.core.wordings import CHOICE_PROBES, VR, WHICH_Q

Declared = TypeVar("Declared", Cell, Probe)

_BUILT_IN = (*SIX_CELLS, *CHOICE_PROBES, VR, WHICH_Q)


def meaning(stored_name: str) -> str:
    """A stored cell's or probe's name, reduced to what it measures: renaming does not change this."""
    stored_name = stored_name.removesuffix("_ended")
    base = stored_name.removesuffix("_words")
    digests = {declared.name: _digest(declared) for declared in _BUILT_IN}
    return digests.get(base, base.rpartition("@")[2]) + stored_name[len(base) :]


def given_name(stored_name: str) -> str:
    """A stored cell's or probe's name, without the digest of its definition."""
    return re.sub("@[0-9a-f]{8}", "", stored_name)


def with_stored_name(declared: Declared) -> Declared:
    """Named after its definition too, so that two meanings of one name never share measurements."""
    return declared if declared in _BUILT_IN else replace(declared, name=f"{declared.name}@{_digest(declared)}")


def _digest(declared: Cell | Probe) -> str:
    return hashlib.sha256(repr(_definition(declared)).encode()).hexdigest()[:8]


def _definition(declared: Cell | Probe) -> tuple[object, ...]:
    """Spelled out, because stored names must outlive any change to these classes."""
    if isinstance(declared, PythonCell):
        return ("python", declared.code)
    if isinstance(declared, RefreshedCell):
        return (declared.visible, declared.source, "refreshed", declared.first, declared.last)
    if isinstance(declared, StaleQuestionCell):
        return (declared.visible, declared.source, "whole question" if declared.whole else "question")
    if isinstance(declared, Cell):
        return (declared.visible, declared.source)
    if isinstance(declared, Choice):
        return ("choice", declared.text, declared.options, declared.words)
    if isinstance(declared, Answers):
        return ("answers", declared.text, declared.options)
    assert isinstance(declared, FreeText)
    return ("text", declared.text, declared.max_tokens, *([declared.temperature] if declared.temperature else []))
