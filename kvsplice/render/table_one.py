"""Table 1: each report by cell, measured here and as published."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kvsplice.analysis.published import PUBLISHED, SOURCE
from kvsplice.beds.core.cells import FOUR_CELLS
from kvsplice.prereg.judge import INVALID, NOT_FINDINGS
from kvsplice.render.export import as_csv
from kvsplice.render.formats import number, with_interval
from kvsplice.render.tables import TextTable, as_markdown

Line = dict[str, Any]

CELLS = tuple(cell.name for cell in FOUR_CELLS)
HEADER = ("Report", "Source", "n", *CELLS, "Contrast", "Verdict", "Follows")
CAPTION = (
    "Cells give the probability of the first option, or how often the visible question is given. Contrasts are "
    "off_cached minus off_donor (for WHICH-Q and VR, minus off_recomputed), with 95% intervals. "
    "Rows marked published are the study's figures, and were not measured here."
)
FOLLOWS = {
    "SUPPORT": "cache",
    "PARTIAL": "cache, partly",
    "CACHE": "cache",
    "CACHE-READ": "cache",
    "FIT-ROUTE": "cache, inverted",
    "RECORD": "record",
    "QUOTE-ONLY": "trace",
    "DELIBERATION": "trace",
}


class Report(NamedTuple):
    """Whichever of `beds` has most items supplies the row. With `role`, the bed's verdict is not about it."""

    name: str
    beds: tuple[str, ...]
    probe: str
    contrast: str
    unit: str
    role: str = ""


REPORTS = (
    Report("FIT", ("fit",), "fit", "D", "probability"),
    Report("COH", ("fit",), "coh", "D_coh", "probability", "secondary"),
    Report("OWN", ("own",), "own", "D", "nats"),
    Report("EDIT", ("edit",), "edit", "D", "nats"),
    Report("WHICH-Q", ("own", "vr", "fit"), "which_q", "D_which_q", "rate", "descriptive"),
    Report("VR", ("vr",), "vr", "D", "rate"),
    Report("FIT, thinking", ("think",), "fit_think", "D_think", "nats"),
)


def table_lines(runs: Mapping[str, Mapping[str, Any]]) -> list[Line]:
    """`runs` holds each model's bed results, by name."""
    lines = []
    for report in REPORTS:
        for model, results in runs.items():
            lines += list(_measured(report, results, model)) or [_line(report, f"measured: {model}", verdict="missing")]
        n, cells, contrast, verdict, follows = PUBLISHED[report.name]
        lines.append(_line(report, SOURCE, n, cells, contrast, verdict, follows))
    return lines


def as_table(lines: Sequence[Line]) -> TextTable:
    rows = []
    for line in lines:
        cells = ["" if line[cell] is None else number(line[cell], "probability") for cell in CELLS]
        contrast = "" if line["value"] is None else with_interval(line, "tenths" if _in_tenths(line) else line["unit"])
        unit = " nats" if contrast and line["unit"] == "nats" else ""
        verdict = line["verdict"] + (" (exploratory)" if line["exploratory"] else "")
        rows.append(
            [line["report"], line["source"], str(line["n"] or ""), *cells, contrast + unit, verdict, line["follows"]]
        )
    return TextTable(HEADER, rows)


def as_document(lines: Sequence[Line], form: str) -> str:
    """The table as csv, markdown or latex."""
    import pandas as pd
    from tabulate import tabulate

    if form == "csv":
        return as_csv(pd.DataFrame(lines).astype({"n": "Int64"}))
    if form == "latex":
        return f"% {CAPTION}\n{tabulate(as_table(lines).rows, HEADER, 'latex_booktabs', disable_numparse=True)}\n"
    return f"{as_markdown(as_table(lines))}\n{CAPTION}\n"


def _in_tenths(line: Line) -> bool:
    """A published figure gets no digit that the study does not give."""
    return line["source"] == SOURCE and all(round(line[key], 1) == line[key] != 0 for key in ("value", "lo", "hi"))


def _measured(report: Report, results: Mapping[str, Any], model: str) -> Iterator[Line]:
    for suffix in ("", "-terse"):
        candidates = (results[bed + suffix] for bed in report.beds if bed + suffix in results)
        result = max(candidates, key=lambda result: result["n"], default=None)
        for readout, figures in result["readouts"].items() if result else ():
            by_cell = figures["cells"].get(f"{report.probe}_words") or figures["cells"][report.probe]
            free_text = report.unit == "rate"
            measure = "visible" if free_text else "probability"
            prompted = any(note.startswith("Prompted") for note in figures["notes"])
            details = ["" if free_text else readout, suffix.lstrip("-"), "prompted reasoning" if prompted else ""]
            verdict = figures["verdict"]
            # A choice readout's failure says nothing about free text on the same items.
            if report.role and verdict != INVALID:
                verdict = f"{report.role}; {verdict}" if verdict in NOT_FINDINGS and not free_text else report.role
            yield _line(
                report,
                ", ".join([f"measured: {model}", *filter(None, details)]),
                figures["n"],
                [by_cell[cell].get(measure, {}).get("value") for cell in CELLS],
                [figures["contrasts"][report.contrast][key] for key in ("value", "lo", "hi")],
                verdict,
                FOLLOWS.get(verdict, ""),
                figures["exploratory"],
            )
            if free_text:
                break


def _line(
    report: Report,
    source: str,
    n: int | None = None,
    cells: Sequence[float | None] = (None,) * 4,
    contrast: Sequence[float | None] = (None,) * 3,
    verdict: str = "",
    follows: str = "",
    exploratory: bool = False,
) -> Line:
    return {
        "report": report.name,
        "source": source,
        "n": n,
        **dict(zip(CELLS, cells, strict=True)),
        **dict(zip(("value", "lo", "hi"), contrast, strict=True)),
        "unit": report.unit,
        "verdict": verdict,
        "exploratory": exploratory,
        "follows": follows,
    }
