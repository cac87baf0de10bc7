"""What a contrast computes is in its entry's hash, and its table shows the figures that give it."""

import random
import re
from dataclasses import replace

import pytest
from kvsplice.beds import catalogue, fit
from kvsplice.beds.catalogue import BEDS, find_bed
from kvsplice.beds.core.cells import OFF_CACHED, OFF_DONOR, OFF_RECOMPUTED
from kvsplice.beds.core.classify import CLASSES
from kvsplice.beds.core.probes import FreeText, Greedy
from kvsplice.beds.core.stored_names import given_name
from kvsplice.beds.core.wordings import COH, FIT

from kvsplice.study.documents.bed_tables import cells_table, contrasts_table, worked_out
from kvsplice.study.documents.verdicts import verdict_lines
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import build_run, item_for
from tests.cli import as_json
from tests.release.interface import FOLDER

ITEMS = 12
CUSTOM = """
bed = "mine"
hypothesis = "It moves."
primary_contrast = "D"
cells.stale = {{ visible = "edited", cache = "donor" }}
cells.other = {{ visible = "paraphrase", cache = "donor" }}
probes.one = {{ text = "One?", kind = "{kind}" }}
probes.two = {{ text = "Two?", kind = "{kind}" }}
contrasts.D = {{ probe = {probes}, cell = "stale", minus = "other", measure = "{measure}" }}
"""


def with_d(*compared):
    def analyse(analysis):
        fit.analyse(analysis)
        analysis.compare("D", *compared)

    return replace(fit.BED, analyse=analyse)


@pytest.mark.parametrize(
    ("bed", "same"),
    [
        (with_d(FIT, OFF_CACHED, OFF_DONOR, "probability"), True),
        (with_d(FIT, OFF_CACHED, OFF_RECOMPUTED, "probability"), False),
        (with_d(FIT, OFF_DONOR, OFF_CACHED, "probability"), False),
        (with_d(COH, OFF_CACHED, OFF_DONOR, "probability"), False),
        (with_d(FIT, OFF_CACHED, OFF_DONOR, "log_odds"), False),
    ],
)
def test_a_built_in_beds_hash_covers_what_its_contrasts_compute(monkeypatch, bed, same):
    registered = find_bed("fit").entry.hash
    monkeypatch.setitem(catalogue.BEDS, "fit", bed)
    assert (find_bed("fit").entry.hash == registered) == same
    departures = as_json("verdict", FOLDER, "--bed", "fit")["fit"]["departures"]
    assert ("the entry has changed since this run recorded it" not in departures) == same


@pytest.mark.parametrize("bed", BEDS)
def test_each_built_in_bed_computes_what_it_was_released_with(bed):
    stored = (catalogue.REGISTRY / "stored_hashes.toml").read_text()
    assert f'= "{find_bed(bed).entry.versions[0].hash}"' in stored


def random_result(registered, readout):
    """Every fourth item has no paraphrase, so that a contrast can have fewer items than one of its cells."""
    draw, name, design = random.Random(0), registered.bed.name, registered.bed.design_for(readout)

    def answering(probe, lean):
        if isinstance(probe, FreeText):
            return lambda *_: draw.choice(["visible", "original", "A reply.", "Two?", "What is donor number 1?", "No."])
        if isinstance(probe, Greedy):
            return lambda *_: draw.choice(["30", "41", "37"])
        return lambda *_: {"log_odds": draw.gauss(lean, 1), "text": f"So the answer is {draw.choice(['yes', 'no'])}."}

    answers = {}
    for cell, probe in design:
        lean = 4 if cell.visible == "original" else draw.uniform(-4, 1)
        answers.setdefault(probe.name.removesuffix("_words"), {})[cell.name] = answering(probe, lean)
    items = [item_for(name, index) for index in range(ITEMS)]
    if name != "repair":
        items = [replace(item, paraphrase="") if index % 4 == 0 else item for index, item in enumerate(items)]
    return bed_result(build_run(name, design, answers, ITEMS, items=items), registered, "natural", {readout: ITEMS})


def as_number(text):
    """Of arithmetic, a figure, or a count such as "3 of 12"."""
    plain = re.sub(r"\(n = \d+\)", "", text).replace("−", "-").replace("÷", "/").replace(" of ", "/")
    return eval(plain)


def assert_follows(registered, readout):
    result = random_result(registered, readout).readouts[readout]
    for name, contrast in result.contrasts.items():
        if contrast.value is not None and re.search("[−÷]", contrast.label) and not name.startswith(("r", "G")):
            assert as_number(worked_out(contrast)) == pytest.approx(contrast.value, abs=0.03, rel=0.03), name
    primary = result.contrasts[result.primary_contrast]
    (row,) = (row for row in contrasts_table(result).rows if row[0] == result.primary_contrast)
    assert as_number(row[2]) == pytest.approx(primary.value, abs=0.03, rel=0.03)

    # The columns of the primary contrast come first, in the order of its terms.
    table = {row[0]: row[2:] for row in cells_table(registered, readout, result).rows}
    terms = [term for term in (*primary.terms, *primary.over) if term.cell]
    columns = list(dict.fromkeys((*term.probes, term.measure) for term in terms))
    for term in terms:
        shown = table[given_name(term.cell)][columns.index((*term.probes, term.measure))]
        assert as_number(shown) == pytest.approx(term.value, abs=0.006)


@pytest.mark.parametrize(("bed", "readout"), [(name, own) for name, bed in BEDS.items() for own in bed.readouts()])
def test_every_contrast_follows_from_the_figures_beside_it(bed, readout):
    assert_follows(find_bed(bed), readout)


@pytest.mark.parametrize("probes", ['["one"]', '["one", "two"]'])
@pytest.mark.parametrize("measure", ["log_odds", "probability", *CLASSES])
def test_so_does_a_custom_one_in_any_measure(tmp_path, measure, probes):
    kind = "text" if measure in CLASSES else "choice"
    (tmp_path / "mine.toml").write_text(CUSTOM.format(kind=kind, measure=measure, probes=probes))
    assert_follows(find_bed(tmp_path / "mine.toml"), "text" if kind == "text" else "letters")


@pytest.mark.parametrize(("readout", "advice"), [("letters", "Try --readout words"), ("words", "Try another --model")])
def test_a_failed_control_says_what_to_try(readout, advice):
    registered = find_bed("fit")
    run = build_run("fit", registered.bed.design_for(readout), {}, 30)
    (line,) = verdict_lines(bed_result(run, registered, "natural", {readout: 30}), registered)
    assert (line.verdict, line.advice[: len(advice)]) == ("INSTRUMENT-FAILED", advice)
