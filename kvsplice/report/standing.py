"""Whether a probe's figures are evidence. That can differ from its bed's verdict, and holds wherever they are shown."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import NamedTuple

from kvsplice.beds.core.analysis import Analysis
from kvsplice.beds.core.probes import THINKING, Choice, Probe
from kvsplice.documents.document import Tone
from kvsplice.prereg.entry import Condition
from kvsplice.study.claims import CLAIMS, is_evidence
from kvsplice.study.documents.verdicts import tone_of
from kvsplice.study.results import ReadoutResult

NO_RULE = "no rule"


class Standing(NamedTuple):
    ruling: str
    """The verdict if a rule reads the probe, and else what is to be said of it."""
    tone: Tone
    is_stated: bool = False
    """Whether the answers that its traces state stand in for those that were scored."""


def withheld_probes(analysis: Analysis, result: ReadoutResult) -> set[str]:
    """The names of those that a withheld contrast reads, and no contrast that a rule still stands on."""

    def read_by(contrasts: Iterable[str]) -> set[str]:
        terms = (term for name in contrasts for column in analysis.contrasts[name].columns for term in column.terms)
        return {probe.name for term in terms for probe in term.probes}

    withheld = {name for name, contrast in result.contrasts.items() if contrast.withheld}
    return read_by(withheld) - read_by(ruled_contrasts(result) - withheld)


def ruled_contrasts(result: ReadoutResult) -> set[str]:
    return {Condition.parse(own.condition).contrast for rule in result.rules for own in rule.conditions}


def standing_of(
    probe: Probe, result: ReadoutResult, primary: Iterable[Probe], withheld: Container[str] = ()
) -> Standing:
    is_stated = result.by_stated_answers and isinstance(probe, Choice) and probe.phase == THINKING
    if probe in primary:
        return Standing(result.verdict, tone_of(result), is_stated)
    for claim in CLAIMS:
        # Such a probe has a control of its own, and does not depend on how the bed's choices are read.
        if claim.role == "descriptive" and claim.probe == probe.name and claim.contrast in result.contrasts:
            if is_evidence(claim, result):
                return Standing(NO_RULE, "finding")
            return Standing("withheld" if result.contrasts[claim.contrast].withheld else result.verdict, "no-finding")
    if probe.name in withheld and not is_stated:
        return Standing("withheld", "no-finding")
    return Standing(NO_RULE, "finding", is_stated) if result.is_finding else Standing(result.verdict, "no-finding")
