"""Writes the page, with its data, scripts and figures inside it."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pydantic_core import to_jsonable_python

from kvsplice.analysis.published import SOURCE
from kvsplice.analysis.table_one import table_lines
from kvsplice.beds.core.cells import SIX_CELLS
from kvsplice.prereg.judge import NOT_FINDINGS
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.provenance import VERSION
from kvsplice.render import audit_tables, formats, plain, result_tables, table_one
from kvsplice.render.report import glossary, terms, verdict_lines
from kvsplice.render.report.addresses import address
from kvsplice.render.report.case_data import case_data
from kvsplice.render.report.contents import Contents, gather
from kvsplice.render.report.figures import SavedFigure, save_figures
from kvsplice.render.report.item_data import item_data
from kvsplice.render.report.opening import STUDY, opening
from kvsplice.render.report.servers import ServerSection, holds_a_run, server_sections
from kvsplice.render.tables import text_table
from kvsplice.store.files import replace_file

_PACKAGE = Path(__file__).parent


def write_report(folders: list[Path], page: Path) -> Path | None:
    """Returns the folder of the figures, or None if there is nothing to draw."""
    servers = server_sections(folders)
    runs = gather([folder for folder in folders if holds_a_run(folder)])
    folder = page.with_name(f"{page.stem}-figures")
    replace_file(page, render_page(runs, servers, save_figures(runs, folder) if runs else []))
    return folder if runs else None


def render_page(runs: Sequence[Contents], servers: Sequence[ServerSection], figures: Sequence[SavedFigure]) -> str:
    environment = Environment(
        loader=PackageLoader("kvsplice.render.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(
        base64=lambda data: base64.b64encode(data).decode(),
        explained=terms.explained,
        jsonable=to_jsonable_python,
        named=terms.named,
    )

    def figures_of(run: str, section: str) -> list[SavedFigure]:
        return [figure for figure in figures if (figure.run, figure.section) == (run, section)]

    environment.globals.update(
        address=address,
        audit_tables=audit_tables,
        embedded=_embedded,
        figures_of=figures_of,
        formats=formats,
        glossary=glossary,
        not_findings=NOT_FINDINGS,
        plain=plain,
        published_source=SOURCE,
        table_one=table_one,
        tables=result_tables,
        term=terms.term,
        verdicts=verdict_lines,
    )
    return environment.get_template("report.html").render(
        runs=runs,
        servers=servers,
        study=STUDY,
        opening=opening(runs),
        cells=text_table(("cell", "what the model is given"), ((c.name, plain.describe_cell(c)) for c in SIX_CELLS)),
        lines=table_lines({run.label: run.beds for run in runs if run.beds}),
        items={run.label: item_data(run) for run in runs},
        cases={run.label: case_data(run) for run in runs},
        tolerances=read_tolerances(),
        version=VERSION,
    )


def _embedded(path: str) -> Markup:
    """One of the package's own scripts or style sheets, which are not templates."""
    return Markup((_PACKAGE / path).read_text(encoding="utf-8"))
