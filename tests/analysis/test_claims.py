"""How a claim fares, and the table of several models."""

import csv
import io
import shutil

import pytest
from kvsplice.beds.catalogue import find_bed

from kvsplice.study.claims import CLAIMS, outcome_of
from kvsplice.study.rows import MEASUREMENTS
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import build_run, cells
from tests.cli import ROOT, as_json, invoke

FIT, COHERENCE = CLAIMS[:2]
SUPPORTING, FLAT = cells(16, 16, -17, -17), cells(0.2, 0.2, 0, 0)


def fit_results(letters, words, cut=0):
    registered = find_bed("fit")
    run = build_run("fit", registered.bed.design_for("letters"), {"fit": letters, "coh": letters}, 36, cut=cut)
    run.add(MEASUREMENTS, build_run("fit", registered.bed.design_for("words"), {"fit": words}, 36).rows.values())
    return {"fit": bed_result(run, registered, "natural", {"letters": 36, "words": 36})}


@pytest.mark.parametrize(
    ("letters", "words", "expected"),
    [
        (SUPPORTING, FLAT, ("held", False)),
        (cells(16, -17, -17, -17), SUPPORTING, ("did not hold", False)),
        (cells(16, -5, -17, -17), SUPPORTING, ("held in part", False)),
        (FLAT, SUPPORTING, ("held", True)),
        (FLAT, FLAT, ("could not be tested", False)),
    ],
)
def test_the_second_readout_counts_only_where_the_registered_one_fails(letters, words, expected):
    outcome = outcome_of(FIT, fit_results(letters, words))
    assert (outcome.status, outcome.secondary) == expected


def test_a_claim_without_a_rule_never_reads_as_held():
    assert outcome_of(COHERENCE, fit_results(SUPPORTING, FLAT)).status == "same sign"
    assert outcome_of(CLAIMS[2], fit_results(SUPPORTING, FLAT)).status == "not run"


def test_the_effect_is_given_with_and_without_cut_replies():
    letters = cells(16, lambda index, order: -17 if index < 9 else 16, -17, -17)
    (cut,) = fit_results(letters, FLAT, cut=9)["fit"].readouts["letters"].cut
    assert (cut.what, cut.cut, cut.total, cut.without.n) == ("replies", 9, 36, 27)
    assert (cut.without.value, cut.within.value) == pytest.approx((1, 0), abs=1e-3)


def test_several_runs_share_one_table_in_every_format(tmp_path):
    runs = [shutil.copytree(ROOT / "tests" / "formats" / "1", tmp_path / name) for name in ("one", "two")]
    sources = [line["source"] for line in as_json("table", *runs, runs[0]) if line["report"] == "VR"]
    measured = [f"measured: tiny ({label}){replies}" for label in ("1: one", "2: two") for replies in ("", ", terse")]
    assert sources == [*measured, "published: Qwen3-8B"]
    for form in ("markdown", "latex"):
        assert all(source in invoke("table", *runs, "--format", form).stdout for source in sources)
    printed = invoke("table", *runs, "--format", "csv", "--figure", tmp_path / "claims.pdf").stdout
    assert {row["source"] for row in csv.DictReader(io.StringIO(printed))} >= set(sources)
    assert (tmp_path / "claims.pdf").read_bytes().startswith(b"%PDF")
