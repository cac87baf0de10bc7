"""Writes the page, with its data, scripts and figures inside it."""

from __future__ import annotations

import base64
import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pydantic_core import to_jsonable_python

from kvsplice.beds.core.cells import SIX_CELLS
from kvsplice.documents.document import Document, text_table
from kvsplice.provenance import VERSION
from kvsplice.report import glossary, markup
from kvsplice.report.case_data import case_data
from kvsplice.report.contents import Contents, gather, holds_a_run, server_documents
from kvsplice.report.figures import DrawnFigure, draw_figures
from kvsplice.report.item_data import item_data
from kvsplice.report.markup import address
from kvsplice.report.opening import STUDY, opening
from kvsplice.store.files import replace_file
from kvsplice.study.claims import SOURCE
from kvsplice.study.documents.plain import describe_cell
from kvsplice.study.documents.study import table_one_document
from kvsplice.study.documents.sweeps import sweep_line
from kvsplice.study.documents.verdicts import verdict_lines
from kvsplice.study.table_one import table_lines

_PACKAGE = Path(__file__).parent


def page_path(out: Path) -> Path:
    """`out` is the page, or else its folder."""
    return out if out.suffix.lower() in (".html", ".htm") else out / "report.html"


def write_report(folders: list[Path], page: Path, *, figure_files: bool = False) -> Path | None:
    """Returns the folder of the figures' files, or None if none is written."""
    servers = server_documents(folders)
    with _collecting_seldom():
        runs = gather([folder for folder in folders if holds_a_run(folder)])
        files = page.with_name(f"{page.stem}-figures") if figure_files and runs else None
        replace_file(page, render_page(runs, servers, draw_figures(runs, files) if runs else []))
    return files


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Every stored row stays in memory to the end, and each pass of the garbage collector would visit them all."""
    usual = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def render_page(runs: Sequence[Contents], servers: Mapping[str, Document], figures: Sequence[DrawnFigure]) -> str:
    environment = Environment(
        loader=PackageLoader("kvsplice.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        base64=lambda data: base64.b64encode(data).decode(),
        explained=markup.explained,
        kind=lambda block: type(block).__name__,
        jsonable=to_jsonable_python,
        named=markup.named,
    )

    def figures_of(run: str, section: str) -> list[DrawnFigure]:
        return [figure for figure in figures if (figure.run, figure.section) == (run, section)]

    environment.globals.update(
        address=address,
        embedded=_embedded,
        figures_of=figures_of,
        glossary=glossary,
        published_source=SOURCE,
        sweep_line=sweep_line,
        term=markup.term,
        verdict_lines=verdict_lines,
    )
    return environment.get_template("report.html").render(
        runs=runs,
        servers=servers,
        study=STUDY,
        opening=opening(runs),
        cells=text_table(("cell", "what the model is given"), ((c.name, describe_cell(c)) for c in SIX_CELLS)),
        table_one=table_one_document(table_lines({run.label: run.beds for run in runs if run.beds})),
        items={run.label: item_data(run) for run in runs},
        cases={run.label: case_data(run) for run in runs},
        version=VERSION,
    )


def _embedded(path: str) -> Markup:
    """One of the package's own scripts or style sheets, which are not templates."""
    return Markup((_PACKAGE / path).read_text(encoding="utf-8"))
