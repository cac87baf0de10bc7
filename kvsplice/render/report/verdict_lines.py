"""What each bed and sweep found, and how a verdict is reached, as the page words it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from kvsplice.analysis.results import ReadoutResult, SweepResult
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.sweep import DIRECTIONS
from kvsplice.prereg.judge import INCONCLUSIVE
from kvsplice.render import plain
from kvsplice.render.causes import explanation
from kvsplice.render.formats import with_interval
from kvsplice.render.report.contents import Contents
from kvsplice.render.tables import TextTable, text_table

Tone = Literal["finding", "inconclusive", "no-finding"]


@dataclass(frozen=True)
class VerdictLine:
    bed: str
    readout: str
    verdict: str
    tone: Tone
    sentence: str
    marks: list[str]
    """A word for each of `caveats` that a short line must not lose."""
    primary: str
    """The primary contrast. It is empty if no item is finished."""
    caveats: list[str]


def verdict_lines(contents: Contents, name: str) -> list[VerdictLine]:
    """Of one bed, with its findings first."""
    bed, registered = contents.beds[name], contents.registered[name]
    lines = []
    for readout, result in plain.findings_first(bed):
        secondary = plain.is_secondary(registered, readout)
        sentence = explanation(registered, readout, result) if result.n else "No finding: no item is finished yet."
        lines.append(
            VerdictLine(
                bed=name,
                readout=readout,
                verdict=result.verdict,
                tone=tone_of(result),
                sentence=sentence,
                marks=marks_of(result, secondary=secondary, has_figure=result.is_finding),
                primary=plain.primary_sentence(result) if result.n else "",
                caveats=plain.caveats(registered, bed, readout),
            )
        )
    return lines


def marks_of(result: ReadoutResult, *, secondary: bool, has_figure: bool) -> list[str]:
    """An unfinished result is exploratory too, which the page's warning says once."""
    unfinished = result.n < result.items_asked
    marks = {
        "secondary": has_figure and secondary,
        "exploratory": has_figure and result.exploratory and not unfinished,
        "unfinished": unfinished,
        "stated": has_figure and result.by_stated_answers,
        "cut": has_figure and any(cut.what == "traces" for cut in result.cut),
    }
    return [mark for mark, applies in marks.items() if applies]


def sweep_line(sweep: SweepResult) -> str:
    if not sweep.n:
        return "No finding: no item is finished yet."
    if sweep.warnings or not sweep.checks.passed:
        return " ".join(["No finding.", *sweep.warnings])
    band = sweep.smallest_band[DIRECTIONS[0]]
    if band is None or not band.confirmed:
        return f"The stale cache was split into {len(sweep.sites)} parts, on {sweep.n} items. This is exploratory."
    return (
        f"A cache that is stale only in {band.name} carries {with_interval(band.held_out)} of the effect, on the "
        f"{band.held_out.n} items that had no part in choosing those layers. This is exploratory."
    )


def tone_of(result: ReadoutResult) -> Tone:
    if result.verdict == INCONCLUSIVE:
        return "inconclusive"
    return "finding" if result.is_finding else "no-finding"


def rules_table(contents: Contents, name: str) -> TextTable:
    """The verdicts that a bed can reach once its gates pass."""
    entry = contents.registered[name].entry
    stated = entry.stated and any(result.by_stated_answers for result in contents.beds[name].readouts.values())
    rules = [*entry.rules, *(entry.stated.rules if entry.stated and stated else ())]
    rows = ((rule.verdict, " and ".join(map(str, rule.when)), rule.meaning) for rule in rules)
    return text_table(("possible verdict", "rule", "meaning"), rows)


def probes_table(contents: Contents, name: str) -> TextTable:
    probes = dict.fromkeys(probed.probe for probed in contents.registered[name].bed.design)
    return text_table(("probe", "asks"), ((given_name(p.name), plain.describe_probe(p)) for p in probes))
