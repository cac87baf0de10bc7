"""What the page is given to show, without a browser."""

import json
import re
from html import unescape
from types import SimpleNamespace

import numpy as np
import pytest
from kvsplice.beds.catalogue import BEDS, find_bed
from kvsplice.beds.core.wordings import FIT
from kvsplice.beds.sweep import DIRECTIONS, choose_sites, sweep_design

from kvsplice.report.bed_plots import contrasts_plot
from kvsplice.report.contents import Contents, gather
from kvsplice.report.item_data import item_data
from kvsplice.report.markup import explained, named
from kvsplice.report.opening import opening
from kvsplice.report.page import render_page
from kvsplice.report.sweep_plots import sweep_plots
from kvsplice.store.manifest import SweepRecord
from kvsplice.study.sweeps import sweep_result
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import build_run, cells
from tests.cli import ROOT, invoke, lines, refusal
from tests.report.folders import HOSTILE, REFERENCE, copy_with, rewrite


def contents_of(bed, answers, label="synthetic", n=30, **options):
    registered = find_bed(bed)
    (readout,) = registered.readouts("words")
    run = build_run(bed, registered.bed.design_for(readout), answers, n, **options)
    result = bed_result(run, registered, "natural", {readout: n})
    return Contents(run, label, {bed: result}, {}, None, result.checks, {bed: registered})


def text_of(html, view="summary"):
    section = html.partition(f'<section id="{view}"')[2].partition("</section>")[0]
    return " ".join(unescape(re.sub("<[^>]*>", "", section)).split())


@pytest.mark.parametrize("bed", BEDS)
def test_each_beds_page_has_its_items_and_their_effects_average_to_its_contrast(bed):
    contents = contents_of(bed, {"fit": cells(5, 4, -5, -5, -5)}, n=6)
    ((readout, sheet),) = item_data(contents).sheets[f"bed/{bed}"].items()
    result = contents.beds[bed]
    contrast = result.readouts[readout].contrasts[result.primary_contrast]
    shown = {(cell.stored, probe.stored) for probe in sheet.probes for cell in probe.cells}
    assert shown == {(cell.name, probe.name) for cell, probe in BEDS[bed].design_for(readout)}
    effects = [effect for effect in sheet.effects if effect is not None]
    if contrast.withheld:
        assert not effects
    elif contrast.unit != "ratio":
        assert (len(effects), np.mean(effects)) == (contrast.n, pytest.approx(contrast.value, abs=1e-3))
    assert "TOO-FEW-ITEMS" in text_of(render_page([contents], {}, []), f"run/synthetic/bed/{bed}")


def test_the_opening_says_on_which_models_a_claim_held():
    follows, ignores = {"fit": cells(5, 5, -5, -5, -5)}, {"fit": cells(5, -5, -5, -5, -5)}
    runs = [contents_of("fit", answers, label) for label, answers in (("A", follows), ("B", ignores), ("C", follows))]
    assert [finding.answer for finding in opening(runs).findings] == ["Yes, on A and C. No, on B."]
    assert [finding.answer for finding in opening(runs[::2]).findings] == ["Yes, on every model."]
    failed = opening([contents_of("fit", follows, mass=0.1)])
    assert "None of the study's claims" in failed.findings[0].answer
    assert not failed.grid[0].cells[0].figure


def test_a_failed_splice_check_is_said_before_any_figure():
    contents = contents_of("fit", {"fit": cells(5, 5, -5, -5, -5)}, checks={"noise_floor": 9.0})
    summary = text_of(render_page([contents], {}, []))
    assert summary.index("synthetic is INVALID") < summary.index("The study's claim")
    assert "Yes, on" not in summary


@pytest.mark.slow
def test_an_unfinished_run_says_how_far_it_has_got(tmp_path):
    def measured(row):
        stop = 0 if "think" in row["probe"] else 10 if ":" in row["cell"] else 45
        return row if int(row["item"][-3:]) < stop else None

    run = copy_with(REFERENCE, tmp_path / "run", ["think", "vr"], audit=None)
    for path in run.glob("audit*"):
        path.unlink()
    rewrite(run / "measurements.jsonl", measured)
    assert list(gather([run])[0].beds) == ["vr", "think"]
    invoke("report", run, "--out", tmp_path, "--figures")
    html = (tmp_path / "report.html").read_text()
    for expected in (
        "Unfinished: SmolLM2-1.7B-Instruct",
        "45 of 120 items are measured for vr in text.",
        "10 of 30 items are measured for the sweep of fit_words.",
        "0 of 60 items are measured for think in words.",
        "not run unfinished",
    ):
        assert expected in text_of(html)
    assert "Only a part: 45 of 120" in text_of(html, "run/SmolLM2-1.7B-Instruct/bed/vr")
    cut = sum(item["truncated"] for item in lines(run / "items.jsonl")[:45])
    assert f"{cut} of 45 replies were cut" in text_of(html, "run/SmolLM2-1.7B-Instruct/bed/vr")
    figures = tmp_path / "report-figures"
    assert {path.stem for path in figures.glob("*.png")} == {path.stem for path in figures.glob("*.pdf")}
    assert {"vr-answers", "claims", "sweep-fit_words-map"} <= {path.stem for path in figures.glob("*.png")}


def test_a_finished_run_does_not():
    assert "nfinished" not in text_of(render_page([contents_of("vr", {})], {}, []))


def test_an_audit_or_a_server_alone_leads_with_its_answer(tmp_path):
    audit = render_page(gather([ROOT / "results" / "audit-example"]), {}, [])
    assert "Audit on SmolLM2-135M-Instruct: No policy that was tested is safe" in text_of(audit)
    assert "Table 1" not in audit.partition("<script id")[0]
    invoke("report", ROOT / "tests" / "servers" / "format_1", "--out", tmp_path)
    assert "STALE. Answers depend on text" in text_of((tmp_path / "report.html").read_text())
    assert str(tmp_path) in refusal("report", tmp_path, "--out", tmp_path / "other.html")


def test_dose_curves_and_head_maps_draw_each_share_in_its_place():
    def share(site):
        return site.dose**2 if site.dose is not None else 0.5 * (site.reader == (1, 2))

    sites = choose_sites(("dose", "readers"), (2, 1), [], [], [], steps=4, query_heads=3)
    answers = {"off_cached": 4, "off_recomputed": 0}
    for site in sites:
        answers |= {site.cell(DIRECTIONS[0]).name: 4 * share(site), site.cell(DIRECTIONS[1]).name: 4}
    run = build_run("fit", sweep_design(FIT, sites), {"fit": answers}, 6, noise=0)
    sweep = sweep_result(run, "fit", SweepRecord(probe="fit", readout="letters", items=6, sites=sites))
    plots = {plot.name: plot.figure for plot in sweep_plots(SimpleNamespace(label="made", sweeps={"fit": sweep}))}
    assert "n = 6 " in plots["sweep-fit-dose"].get_suptitle()
    doses, shares = plots["sweep-fit-dose"].axes[0].lines[0].get_data()
    assert len(doses) >= 4
    assert list(shares) == pytest.approx([dose**2 for dose in doses])
    assert plots["sweep-fit-readers"].axes[0].images[0].get_array().tolist() == [[0, 0, 0], [0, 0, 0.5]]


def test_terms_are_marked_once_and_other_text_is_escaped():
    marked = explained(f"Gates: a gate, not an aggregate. {HOSTILE}")
    assert re.findall(r'href="([^"]*)"', marked) == ["#glossary/gate"]
    assert "<script" not in marked
    assert "<script" not in named(HOSTILE)
    assert "#glossary/window" in named("window:4")
    assert named("window") == "window"


def test_stored_text_cannot_end_the_script_that_holds_it():
    html = render_page([contents_of("vr", {"vr": cells(HOSTILE)}, n=3)], {}, [])
    stored = re.search(r'<script id="items-of/synthetic"[^>]*>(.*?)</script>', html)[1]
    assert HOSTILE in json.loads(stored)["texts"]


def test_only_the_contrasts_that_a_rule_reads_are_drawn_under_its_verdict():
    (contents,) = gather([ROOT / "results" / "smollm3-3b"])
    figure = contrasts_plot({"model": contents.beds["repair"]}).figure
    rulings = {axes.get_xlabel(): axes.get_title().partition("\n")[2] for axes in figure.axes}
    assert rulings == {"share of items": "FIRST-8", "log-odds (nats)": "no rule", "tokens": "no rule"}
