"""Table 1 and the table of claims, as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from kvsplice.analysis.claims import CLAIMS, ClaimOutcome, outcome_of
from kvsplice.analysis.published import PUBLISHED, SOURCE
from kvsplice.analysis.results import BedResult
from kvsplice.analysis.table_one import Line
from kvsplice.beds.core.cells import FOUR_CELLS
from kvsplice.render.formats import number, printable, with_interval
from kvsplice.render.tables import TextTable, as_markdown
from kvsplice.stats.estimate import Estimate

if TYPE_CHECKING:
    import pandas as pd

HEADER = ("Report", "Source", "n", *(cell.name for cell in FOUR_CELLS), "Contrast", "Verdict", "Follows")
CAPTION = (
    "Cells give the probability of the first option, or how often the visible question is given. Contrasts are "
    "off_cached minus off_donor (for WHICH-Q and VR, minus off_recomputed), with 95% intervals over items. "
    "Rows marked published are the study's figures, and were not measured here."
)


def as_table(lines: Sequence[Line]) -> TextTable:
    rows = []
    for line in lines:
        cells = ["" if value is None else number(value, "probability") for value in line.cells]
        contrast = _effect(Estimate(0, line.value, line.lo, line.hi), line.unit, published=line.published)
        verdict = line.verdict + (" (exploratory)" if line.exploratory else "")
        rows.append([line.report, line.source, str(line.n or ""), *cells, contrast, verdict, line.follows])
    return TextTable(HEADER, rows)


def as_narrow_tables(lines: Sequence[Line]) -> list[TextTable]:
    """The contrasts and then the cells, each with its verdicts, so that no figure is read without one."""
    rows = [dict(zip(HEADER, row, strict=True)) for row in as_table(lines).rows]
    contrasts = ("Report", "Source", "n", "Contrast", "Verdict", "Follows")
    cells = ("Report", "Source", *(cell.name for cell in FOUR_CELLS), "Verdict")
    return [
        TextTable(contrasts, [[row[name] for name in contrasts] for row in rows]),
        TextTable(cells, [[row[name] for name in cells] for row in rows if row["n"]]),
    ]


def as_frame(lines: Sequence[Line]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(map(asdict, lines)).astype({"n": "Int64"})


def as_document(lines: Sequence[Line], form: str) -> str:
    """The table as markdown or latex."""
    from tabulate import tabulate

    if form == "latex":
        rows = [[printable(" ".join(cell.split())) for cell in row] for row in as_table(lines).rows]
        return f"% {CAPTION}\n{tabulate(rows, HEADER, 'latex_booktabs', disable_numparse=True)}\n"
    return f"{as_markdown(as_table(lines))}\n{CAPTION}\n"


def claims_table(runs: Mapping[str, Mapping[str, BedResult]]) -> TextTable:
    """A row for each of the study's claims, and a column for each model."""
    rows = []
    for claim in CLAIMS:
        published = PUBLISHED.get(claim.name)
        effect = _effect(Estimate(0, *published.contrast), claim.unit, published=True) if published else ""
        rows.append([claim.sentence, effect, *(_outcome(outcome_of(claim, results)) for results in runs.values())])
    return TextTable(("claim", SOURCE, *runs), rows)


def _outcome(outcome: ClaimOutcome) -> str:
    result, effect = outcome.result, outcome.effect
    if result is None or effect is None or outcome.status == "could not be tested":
        return outcome.status + "".join(f' (failed: "{gate}")' for gate in outcome.failed_gates[:1])
    caveats = [*["in words"] * outcome.secondary, *["by stated answers"] * result.by_stated_answers]
    caveats += [*[f"exploratory, {result.n} items"] * result.exploratory]
    return f"{outcome.status}: {_effect(effect, effect.unit)}" + (f" ({'; '.join(caveats)})" if caveats else "")


def _effect(estimate: Estimate, unit: str, *, published: bool = False) -> str:
    if estimate.value is None:
        return ""
    # A published figure gets no digit that the study does not give.
    figures = (estimate.value, estimate.lo or 0, estimate.hi or 0)
    in_tenths = published and all(round(figure, 1) == figure != 0 for figure in figures)
    return with_interval(estimate, "tenths" if in_tenths else unit) + (" nats" if unit == "nats" else "")
