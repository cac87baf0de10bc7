"""Writes the page, with every figure inside it and beside it."""

from __future__ import annotations

import base64
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined

from kvsplice.analysis.published import SOURCE
from kvsplice.analysis.table_one import FOLLOWS, table_lines
from kvsplice.beds.sweep import DIRECTIONS
from kvsplice.prereg.judge import NOT_FINDINGS
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.provenance import VERSION
from kvsplice.render import audit_tables, formats, result_tables, table_one
from kvsplice.render.report.audit_plots import audit_plots
from kvsplice.render.report.bed_plots import bed_plots, cell_diagram
from kvsplice.render.report.claims_plot import claims_plot
from kvsplice.render.report.contents import gather
from kvsplice.render.report.style import SETTINGS, Plot
from kvsplice.render.report.sweep_plots import sweep_plots
from kvsplice.store.files import explained, replace_file

_DPI = 160


def write_report(folders: list[Path], page: Path) -> Path:
    """Returns the folder of the figures."""
    runs, figures = gather(folders), page.with_name(f"{page.stem}-figures")
    beds = {run.label: run.beds for run in runs}
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        shared = _save([cell_diagram(), *([claims_plot(beds)] if any(beds.values()) else [])], figures, "")
        plots = {}
        for index, run in enumerate(runs, 1):
            prefix = "" if len(runs) == 1 else f"{index}-{re.sub(r'[^A-Za-z0-9.]+', '-', run.label).strip('-')}-"
            plots[run.label] = _save(
                (p for draw in (bed_plots, sweep_plots, audit_plots) for p in draw(run)), figures, prefix
            )
    environment = Environment(
        loader=PackageLoader("kvsplice.render.report"), autoescape=True, undefined=StrictUndefined
    )
    environment.globals.update(
        formats=formats,
        tables=result_tables,
        follows=FOLLOWS,
        published_source=SOURCE,
        audit_tables=audit_tables,
        table=table_one,
        not_findings=NOT_FINDINGS,
        ways=DIRECTIONS,
    )
    html = environment.get_template("report.html").render(
        runs=runs,
        shared_plots=shared,
        plots=plots,
        lines=table_lines(beds),
        entries=[entry for run in runs for entry in run.browser_entries()],
        tolerances=read_tolerances(),
        version=VERSION,
    )
    replace_file(page, html)
    return figures


def _save(plots: Iterable[Plot], folder: Path, prefix: str) -> dict[str, list[dict[str, Any]]]:
    """Saves each as PNG and PDF, and returns what the page needs of them, by section."""
    sections = defaultdict(list)
    for section, name, caption, figure in plots:
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=_DPI)
        with explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{prefix}{name}.png").write_bytes(png.getvalue())
            figure.savefig(folder / f"{prefix}{name}.pdf", metadata={"CreationDate": None})
        image = {"png": base64.b64encode(png.getvalue()).decode(), "width": round(figure.get_figwidth() * 105)}
        sections[section].append({**image, "caption": caption, "title": figure.get_suptitle()})
    return sections
