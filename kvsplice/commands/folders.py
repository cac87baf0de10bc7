"""The commands that turn stored folders into something else: `show`, `table`, `report`, `export` and `merge`."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from kvsplice.audit.case_tokens import lay_out_case
from kvsplice.audit.document import case_document
from kvsplice.audit.rows import AuditRows
from kvsplice.commands import options as shared
from kvsplice.documents.document import Block, Sentence, as_latex, as_markdown, part_warnings
from kvsplice.documents.terminal import print_blocks, print_document, print_json, verbatim
from kvsplice.interventions.errors import KvspliceError
from kvsplice.report.export import as_csv, as_workbook, audit_frame, maps_frame, measurements_frame, print_csv
from kvsplice.report.merge import merge_runs
from kvsplice.report.parts import parts_of
from kvsplice.store.files import replace_file
from kvsplice.study.claims import has_claims
from kvsplice.study.documents.beds import item_document
from kvsplice.study.documents.study import CLAIMS_CAPTION, as_frame, claims_table, table_one_document
from kvsplice.study.item_tokens import lay_out_item
from kvsplice.study.rows import Run, labelled_runs
from kvsplice.study.table_one import table_lines
from kvsplice.study.verdicts import bed_results

_NOT_TABLES = (".json", ".jsonl", ".toml", ".xls", ".ods", ".parquet", ".html", ".pdf")


@click.command()
@shared.run_argument
@click.option("--item", help="An item's number, or its id, such as arith-007. Default: the first.")
@click.option("--cell", help="Default: off_cached, or the item's last cell.")
@click.option("--probe", help="The probe to lay out, and the only one whose answers are printed.")
@click.option("--case", help="An audit case's id, in place of an item.")
@click.option("--policy", help="The case's policy to draw. Default: keep-downstream, if it keeps a stale token.")
@click.option("--model", help="Where a local model is now, if it has been moved.")
@shared.json_option
def show(run: Path, case: str | None, policy: str | None, as_json: bool, **of_item: str | None) -> None:
    """Show an item or audit case token by token, with its answers.

    Loads the tokenizer at most, and no weights.
    """
    stored = Run.read(run)
    if (case or policy) and any(of_item.values()):
        raise click.UsageError("--case and --policy are for audits, and the other options for items.")
    if case or policy or (stored.manifest.audit and not stored.items):
        records = AuditRows(stored)
        drawn = lay_out_case(records, case or next(iter(records.cases), ""), policy)
        return print_json(drawn) if as_json else print_document(case_document(drawn))
    laid_out = lay_out_item(stored, of_item["item"] or "0", of_item["cell"], of_item["probe"], of_item["model"])
    print_json(laid_out) if as_json else print_document(item_document(laid_out))


@click.command()
@click.argument("runs", type=shared.PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--format", "form", type=click.Choice(["terminal", "markdown", "csv", "latex"]), default="terminal")
@click.option("--figure", type=shared.FILE, help="Also draw each claim by model, in a .png, .pdf or .svg file.")
@shared.json_option
def table(runs: tuple[Path, ...], form: str, figure: Path | None, as_json: bool) -> None:
    """Print Table 1 for each RUN, beside the published figures."""
    if figure and figure.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise click.BadParameter("name a .png, .pdf or .svg file.", param_hint="--figure")
    results = {label: bed_results(run) for label, run in labelled_runs(runs).items()}
    lines = table_lines(results)
    document = table_one_document(lines)
    if as_json:
        print_json(lines)
    elif form == "terminal":
        claims: list[Block] = [claims_table(results), Sentence(f"{CLAIMS_CAPTION}\n", "note")]
        print_blocks(*(claims if has_claims(results) else []), *document.blocks)
    elif form == "csv":
        print_csv(as_frame(lines))
    else:
        sys.stdout.buffer.write((as_latex if form == "latex" else as_markdown)(*document.blocks).encode())
    if figure:
        from kvsplice.report.summary_plots import write_claims_plot  # matplotlib is slow to import

        write_claims_plot(results, figure)


@click.command()
@click.argument("runs", type=shared.PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--out", type=shared.PATH, default="report.html", show_default=True, help="An .html file, or a folder.")
@click.option("--figures", is_flag=True, help="Also write every figure as PNG and PDF, in a folder beside the page.")
def report(runs: tuple[Path, ...], out: Path, figures: bool) -> None:
    """Write one self-contained HTML page.

    RUN is a folder of beds, sweeps or an audit, or a server's folder. Several runs are compared model by model.
    Needs no model and no network.
    """
    from kvsplice.report.page import page_path, write_report  # matplotlib is slow to import

    page = page_path(out)
    files = write_report(list(runs), page, figure_files=figures)
    verbatim(f"Wrote {page}, and its figures in {files}." if files else f"Wrote {page}.")


@click.command()
@shared.run_argument
@click.option(
    "--out",
    type=shared.UserPath(path_type=Path, dir_okay=False, allow_dash=True),
    help="A .csv, .tsv or .xlsx file. Default: CSV on standard output.",
)
@click.option("--audit", is_flag=True, help="The audit's answers, from a folder that also holds beds.")
@click.option("--maps", is_flag=True, help="The effect maps of its sweeps, with a row per item and part.")
def export(run: Path, out: Path | None, audit: bool, maps: bool) -> None:
    """Write RUN as a table: a row per item, cell, probe and order, or per audit case and policy."""
    suffix = out.suffix.lower() if out else ""
    if suffix in _NOT_TABLES:
        raise KvspliceError(f"export writes CSV, TSV or .xlsx, so it will not write to {out}.")
    stored = Run.read(run)
    if audit and not stored.manifest.audit:
        raise KvspliceError(f"{run} holds no audit.")
    if audit and maps:
        raise click.UsageError("--audit and --maps make two tables. Give one of them.")
    of_audit = audit or (stored.manifest.audit and not stored.rows)
    frame = (maps_frame if maps else audit_frame if of_audit else measurements_frame)(stored)
    print_blocks(*part_warnings(part.warning for part in parts_of(stored)), err=True)
    if out is None or str(out) == "-":
        print_csv(frame)
    elif suffix == ".xlsx":
        replace_file(out, as_workbook(frame))
    else:
        # Without the byte-order mark, Excel misreads UTF-8.
        replace_file(out, "\ufeff" + as_csv(frame, "\t" if suffix == ".tsv" else ","))


@click.command()
@click.argument("runs", type=shared.PATH, nargs=-1, required=True, metavar="RUN...")
@click.option("--out", type=shared.PATH, required=True, metavar="DIR", help="A new folder.")
def merge(runs: tuple[Path, ...], out: Path) -> None:
    """Join the shards of a run, or other folders of one identity, into one folder.

    No RUN is changed. Needs no model.
    """
    manifest = merge_runs(runs, out).manifest
    verbatim(f"Merged {len(runs)} folders into {out}.")
    if manifest.beds or manifest.sweeps:
        verbatim(f"For its results: kvsplice verdict {out}", "dim")
    if manifest.audit:
        verbatim(f"For its audit, rerun the audit's command with --out {out}, and without --shard.", "dim")
