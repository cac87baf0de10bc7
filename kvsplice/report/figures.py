"""The figures that Matplotlib draws: as images for the page, and as PNG and PDF files for a paper."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg

from kvsplice.report.bed_plots import bed_plots, cell_diagram, item_plots
from kvsplice.report.contents import Contents
from kvsplice.report.map_plots import map_plots
from kvsplice.report.style import SETTINGS, Plot
from kvsplice.report.summary_plots import audit_plots, claims_plot
from kvsplice.report.sweep_plots import sweep_plots
from kvsplice.store.files import explained
from kvsplice.study.claims import has_claims


@dataclass(frozen=True)
class DrawnFigure:
    run: str
    """The run's label. It is empty for a figure of all the runs."""
    section: str
    name: str
    file_stem: str
    title: str
    caption: str
    inches: tuple[float, float]
    png: bytes


def draw_figures(runs: Sequence[Contents], folder: Path | None) -> list[DrawnFigure]:
    """Those that the page holds. A `folder` gets them as files, and also the plots that the page draws itself."""
    beds = {run.label: run.beds for run in runs if run.beds}
    with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        drawn = _draw([cell_diagram(), *([claims_plot(beds)] if has_claims(beds) else [])], folder, "", "")
        for index, run in enumerate(runs, 1):
            prefix = "" if len(runs) == 1 else f"{index}-{re.sub(r'[^A-Za-z0-9.]+', '-', run.label).strip('-')}-"
            plots = (plot for draw in (bed_plots, sweep_plots, map_plots, audit_plots) for plot in draw(run))
            drawn += _draw(plots, folder, run.label, prefix)
            if folder:
                _draw(item_plots(run), folder, run.label, prefix)
    return drawn


def _draw(plots: Iterable[Plot], folder: Path | None, run: str, prefix: str) -> list[DrawnFigure]:
    drawn = []
    for section, name, caption, figure in plots:
        # savefig would draw it twice: once for its layout, and once for the file.
        FigureCanvasAgg(figure).print_png(png := io.BytesIO(), pil_kwargs={"compress_level": 3})
        if folder:
            figure.set_layout_engine(None)
            figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
            with explained(folder):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{prefix}{name}.png").write_bytes(png.getvalue())
                (folder / f"{prefix}{name}.pdf").write_bytes(pdf.getvalue())
        title, inches = figure.get_suptitle(), (figure.get_figwidth(), figure.get_figheight())
        drawn.append(DrawnFigure(run, section, name, prefix + name, title, caption, inches, png.getvalue()))
    return drawn
