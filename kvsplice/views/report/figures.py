"""Saves the figures beside the page, as PNG and PDF."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib

from kvsplice.analysis.study import has_claims
from kvsplice.store.files import explained
from kvsplice.views.report.bed_plots import bed_plots, cell_diagram
from kvsplice.views.report.contents import Contents
from kvsplice.views.report.style import SETTINGS, Plot
from kvsplice.views.report.summary_plots import audit_plots, claims_plot
from kvsplice.views.report.sweep_plots import sweep_plots

_DPI = 160


@dataclass(frozen=True)
class SavedFigure:
    run: str
    """The run's label. It is empty for a figure of all the runs."""
    section: str
    name: str
    file_stem: str
    title: str
    caption: str
    inches: tuple[float, float]
    png: bytes
    pdf: bytes


def save_figures(runs: Sequence[Contents], folder: Path) -> list[SavedFigure]:
    beds = {run.label: run.beds for run in runs}
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        saved = _save([cell_diagram(), *([claims_plot(beds)] if has_claims(beds) else [])], folder, "", "")
        for index, run in enumerate(runs, 1):
            prefix = "" if len(runs) == 1 else f"{index}-{re.sub(r'[^A-Za-z0-9.]+', '-', run.label).strip('-')}-"
            plots = (plot for draw in (bed_plots, sweep_plots, audit_plots) for plot in draw(run))
            saved += _save(plots, folder, run.label, prefix)
    return saved


def _save(plots: Iterable[Plot], folder: Path, run: str, prefix: str) -> list[SavedFigure]:
    saved = []
    for section, name, caption, figure in plots:
        figure.savefig(png := io.BytesIO(), format="png", dpi=_DPI)
        # The layout is settled, and working it out again would double the cost.
        figure.set_layout_engine("none")
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        with explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{prefix}{name}.png").write_bytes(png.getvalue())
            (folder / f"{prefix}{name}.pdf").write_bytes(pdf.getvalue())
        title, inches = figure.get_suptitle(), (figure.get_figwidth(), figure.get_figheight())
        saved.append(
            SavedFigure(run, section, name, prefix + name, title, caption, inches, png.getvalue(), pdf.getvalue())
        )
    return saved
