"""Results as tables of text, which the terminal, the report and Markdown all show alike."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kvsplice.beds.core.classify import CLASSES
from kvsplice.beds.sweep import DIRECTIONS
from kvsplice.prereg.tolerances import CheckOutcome
from kvsplice.render.formats import conditions, exact_note, interval, number, with_interval

Figures = Mapping[str, Any]


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: list[list[str]]


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> TextTable:
    """Columns that are empty throughout are left out."""
    cells = [[str(cell) for cell in row] for row in rows]
    used = [index for index in range(len(header)) if any(row[index] for row in cells)]
    return TextTable([header[index] for index in used], [[row[index] for index in used] for row in cells])


def as_markdown(table: TextTable) -> str:
    def line(cells: Sequence[str]) -> str:
        # An underscore inside a word, and brackets that no link follows, are plain text already.
        escaped = (re.sub(r"[\\`*|<>&~$]|(?<=\])\(|\b_|_\b", r"\\\g<0>", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return line(table.header) + "|---" * len(table.header) + "|\n" + "".join(map(line, table.rows))


def overview(results: Iterable[Figures]) -> TextTable:
    rows = []
    for result in results:
        for readout, figures in result["readouts"].items():
            contrast = figures["contrasts"][result["primary_contrast"]]
            failed = [gate["name"] for gate in figures["gates"] if not gate["passed"] and not gate["withholds"]]
            primary = f"{result['primary_contrast']} = {with_interval(contrast, contrast['unit'])}"
            verdict = figures["verdict"] + (" (exploratory)" if figures["exploratory"] else "")
            rows.append((result["name"], readout, figures["n"], primary, contrast["unit"], verdict, "; ".join(failed)))
    return text_table(("bed", "readout", "n", "primary contrast", "unit", "verdict", "failed gates"), rows)


def readout_tables(figures: Figures, primary: str) -> list[TextTable]:
    """Per-cell figures, contrasts, predictions and gates."""
    cells = [(probe, cell, f) for probe, by_cell in figures["cells"].items() for cell, f in by_cell.items()]
    coarse = ((cell, *f["study_classes"].values()) for probe, cell, f in cells if probe == "vr" and "classes" in f)
    surprisals = ((cell, with_interval(f["surprisal"])) for _, cell, f in cells if "surprisal" in f)
    gates = (("pass" if gate["passed"] else "FAIL", gate["name"], conditions(gate)) for gate in figures["gates"])
    given = [name for name in CLASSES if any(f["classes"][name] for _, _, f in cells if "classes" in f)]
    tables = [
        text_table(
            ("probe", "cell", "n", "p", "log-odds", "mass", "both A", "both B", "consistent", "tied", "cut short"),
            ((probe, cell, *choice_columns(f)) for probe, cell, f in cells if "log_odds" in f),
        ),
        text_table(
            ("probe", "cell", "visible rate", "", *given, "near matches in other"),
            ((probe, cell, *_free_text(f, given)) for probe, cell, f in cells if "classes" in f),
        ),
        text_table(("vr, in the study's classes", "visible", "other question", "other"), coarse),
        text_table(("cell", "the reply's surprisal in its source pass (nats)"), surprisals),
        text_table(
            ("contrast", "", "value", "unit", "95% by item", "95% by triad", "n"),
            ((name, *_contrast(contrast, name == primary)) for name, contrast in figures["contrasts"].items()),
        ),
        _predictions(figures),
        text_table(("", "gate", "conditions"), gates),
    ]
    return [table for table in tables if table.rows]


def check_table(rows: Iterable[CheckOutcome]) -> TextTable:
    outcomes = (("pass" if r.passed else "FAIL", r.label, f"{r.observed:.3g}", r.limit) for r in rows)
    return text_table(("", "splice check", "observed", "must be"), outcomes)


def sweep_table(sweep: Figures) -> TextTable:
    rows = (
        (site["family"], site["name"], site[DIRECTIONS[0]]["n"], *(with_interval(site[way]) for way in DIRECTIONS))
        for site in sweep["sites"]
    )
    return text_table(("over", "part", "n", "share carried, stale into fresh", "share removed, fresh into stale"), rows)


def choice_columns(f: Figures) -> list[object]:
    counts = [f.get("fallback", {}).get(key, "") for key in ("both_a", "both_b", "consistent", "tied")]
    figures = [number(f["probability"]["value"], "probability"), with_interval(f["log_odds"]), number(f["mass"])]
    return [f["n"], *figures, *counts, f"{f['truncated']:.0%}" if "truncated" in f else ""]


def _free_text(f: Figures, classes: Sequence[str]) -> list[object]:
    near = ", ".join(f"{count} {name}" for name, count in f.get("fuzzy", {}).items() if count)
    at_bound = f["visible"]["count"] in (0, f["n"])
    exact = f"exact {interval(f['visible'], 'rate', 'exact_')}" if at_bound else ""
    return [with_interval(f["visible"], "rate"), exact, *(f["classes"][name] for name in classes), near]


def _contrast(c: Figures, primary: bool) -> list[object]:
    label = c["label"] + (" (primary)" if primary else " (post hoc)" if c["post_hoc"] else "")
    value = "withheld" if c["withheld"] else number(c["value"], c["unit"])
    return [label, value, c["unit"], interval(c, c["unit"]), interval(c, c["unit"], "triad_"), exact_note(c) or c["n"]]


def _predictions(figures: Figures) -> TextTable:
    accounts, contrasts = [rule["verdict"] for rule in figures["rules"]], figures["contrasts"]
    rows = (
        (contrasts[name]["label"], *(row.get(a, "") for a in accounts), row["result"], with_interval(contrasts[name]))
        for name, row in figures.get("predictions", {}).items()
    )
    return text_table(("test, and what each account predicts", *accounts, "result", "share"), rows)
