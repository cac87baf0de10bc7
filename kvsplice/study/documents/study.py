"""The study's Table 1 and its table of claims, beside what was measured."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from kvsplice.beds.core.cells import FOUR_CELLS
from kvsplice.documents.document import Block, Document, Sentence, TextTable, part_warnings, text_table
from kvsplice.documents.formats import number, with_interval
from kvsplice.stats.estimate import Estimate
from kvsplice.study.claims import CLAIMS, SOURCE, ClaimOutcome, outcome_of, published_bearing
from kvsplice.study.documents.plain import bearing_words
from kvsplice.study.documents.verdicts import marks_against, standing_mark
from kvsplice.study.results import BedResult
from kvsplice.study.table_one import TableOneLine

if TYPE_CHECKING:
    import pandas as pd

_REPORT = "Self-report"
HEADER = (_REPORT, "Source", "n", *(cell.name for cell in FOUR_CELLS), "Contrast", "Verdict", "Follows")
CAPTION = (
    "Cells give the probability of the first option, or how often the visible question is given. Contrasts are "
    "off_cached minus off_donor (for WHICH-Q and VR, minus off_recomputed), with 95% intervals over items. "
    "So a copy that ignores the cache has a contrast near 0, and that of thinking is the effect that reasoning leaves. "
    "Rows marked published are the study's figures, and were not measured here."
)
CLAIMS_CAPTION = (
    "A probability or a count goes from the control cell to the stale one. Nats are the stale cache's effect on "
    "log-odds, and go from the whole effect to what is left of it."
)


def table_one_document(lines: Sequence[TableOneLine]) -> Document:
    """The study's table, and then any other beds by their own contrasts."""
    table, own = as_table([line for line in lines if not line.label]), [line for line in lines if line.label]
    rows = [dict(zip(HEADER, row, strict=True)) for row in table.rows]
    # The contrasts and then the cells, each with its verdicts, so that no figure is read without one.
    contrasts = (_REPORT, "Source", "n", "Contrast", "Verdict", "Follows")
    cells = (_REPORT, "Source", *(cell.name for cell in FOUR_CELLS), "Verdict")
    narrow = [
        text_table(contrasts, ([row[name] for name in contrasts] for row in rows)),
        text_table(cells, ([row[name] for name in cells] for row in rows if row["n"])),
    ]
    blocks: list[Block] = [*part_warnings(line.part for line in lines)]
    if table.rows:
        blocks += [replace(table, narrow=narrow), Sentence(CAPTION, "note")]
    if own:
        header = ("Bed and contrast", "Compares", "Source", "n", "Value", "Unit", "Verdict")
        own_rows = (
            (line.report, line.label, line.source, line.n, value.removesuffix(" nats"), line.unit, verdict)
            for line, (*_, value, verdict, _) in zip(own, as_table(own).rows, strict=True)
        )
        blocks += [text_table(header, own_rows), Sentence("Brackets hold 95% intervals over items.", "note")]
    return Document(blocks, "Table 1, beside the published figures")


def as_table(lines: Sequence[TableOneLine]) -> TextTable:
    rows = []
    for line in lines:
        cells = ["" if value is None else number(value, "probability") for value in line.cells]
        contrast = effect_words(Estimate(0, line.value, line.lo, line.hi), line.unit, published=line.published)
        # In a document, only a readout is called secondary.
        verdict = re.sub("^(secondary|descriptive)", "no rule", line.verdict)
        verdict += standing_mark(line.exploratory, is_part=bool(line.part))
        rows.append([line.report, line.source, str(line.n or ""), *cells, contrast, verdict, line.follows])
    return TextTable(HEADER, rows)


def as_frame(lines: Sequence[TableOneLine]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(map(asdict, lines)).astype({"n": "Int64"})


def claims_table(runs: Mapping[str, Mapping[str, BedResult]]) -> TextTable:
    """A row for each of the study's claims, and a column for each model."""
    rows = [
        [
            claim.sentence,
            bearing_words(published_bearing(claim)),
            *(_outcome(outcome_of(claim, results)) for results in runs.values()),
        ]
        for claim in CLAIMS
    ]
    return TextTable(("claim", SOURCE, *runs), rows)


def _outcome(outcome: ClaimOutcome) -> str:
    result, bearing = outcome.result, outcome.bearing
    if result is None or bearing is None:
        return outcome.status + "".join(f' (failed: "{gate}")' for gate in outcome.failed_gates[:1])
    caveats = [
        *(["in words"] if outcome.secondary else []),
        *(["by stated answers"] if result.by_stated_answers else []),
    ]
    if result.exploratory:
        caveats.append(f"{'only a part' if result.part else 'exploratory'}, {result.n} items")
    caveats += marks_against(outcome)
    return f"{outcome.status}: {bearing_words(bearing)}" + (f" ({'; '.join(caveats)})" if caveats else "")


def effect_words(estimate: Estimate, unit: str, *, published: bool = False) -> str:
    if estimate.value is None:
        return ""
    # A published figure gets no digit that the study does not give.
    figures = (estimate.value, estimate.lo or 0, estimate.hi or 0)
    in_tenths = published and all(round(figure, 1) == figure != 0 for figure in figures)
    return with_interval(estimate, "tenths" if in_tenths else unit) + (" nats" if unit == "nats" else "")
