"""Entries can be reworded and amended, and folders still know which plan came before their data."""

import json
import shutil

import pytest
from kvsplice.beds.catalogue import BEDS, WITHDRAWN, find_bed

import kvsplice
from tests.cli import ROOT, as_json, invoke, measurements, on, refusal
from tests.release.interface import FOLDER, MODEL

BED = """
bed = "mine"
hypothesis = "It moves."
primary_contrast = "D"
min_items = 2
min_mass = 0
settings = { items = 6, readout = "words" }
cells.stale = { visible = "edited", cache = "original" }
cells.fresh = { visible = "edited", cache = "edited" }
probes.fit = { text = "Does it fit?" }
contrasts.D = { probe = "fit", cell = "stale", minus = "fresh" }
rules = [{ verdict = "HUGE", when = "lo(D) > 1000", meaning = "It moves far." }]
"""
AMENDMENT = """
[[amendments]]
date = 2027-01-05
reason = "That was too much to ask."
contrasts.level = { probe = "fit", cell = "fresh" }
rules = [{ verdict = "BOUNDED", when = "hi(level) < 1000", meaning = "It is finite." }]
"""


@pytest.fixture
def run(tiny, tmp_path):
    def run(text):
        (tmp_path / "mine.toml").write_text(text)
        return as_json("bed", tmp_path / "mine.toml", *on(tiny("plain"), tmp_path / "run"))

    return run


def hash_of(text, folder):
    (folder / "hashed.toml").write_text(text)
    return find_bed(folder / "hashed.toml").entry.hash


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("It moves.", "It shifts.", True),
        ("It moves far.", "Far.", True),
        ("too much", "a lot", True),
        ("min_items = 2", "# Few.\nmin_items=2\nformat_version = 1", True),
        ("min_items = 2", "min_items = 2\naccounts = true", True),
        ("> 1000", ">1000.0", True),
        ("> 1000", "> 1000.001", False),
        ("< 1000", "< 999", False),
        ("Does it fit?", "Does it fit ?", False),
        ("HUGE", "VAST", False),
        ("01-05", "01-04", False),
    ],
)
def test_the_hash_covers_rules_and_not_prose(tmp_path, old, new, same):
    assert (hash_of((BED + AMENDMENT).replace(old, new), tmp_path) == hash_of(BED + AMENDMENT, tmp_path)) == same


def test_an_amendment_after_the_data_keeps_the_registered_verdict_beside_it(run, tmp_path):
    first = run(BED)
    assert (first["verdict"], first["exploratory"]) == ("INCONCLUSIVE", False)
    assert not any(amendment["after_data"] for amendment in first["amendments"])
    amended = run(BED + AMENDMENT)
    assert (amended["verdict"], amended["registered_verdict"]) == ("BOUNDED", "INCONCLUSIVE")
    assert amended["departures"] == ["an amendment that came after the data changed the verdict"]
    assert amended["amendments"][-1] == {
        "date": "2027-01-05",
        "reason": "That was too much to ask.",
        "after_data": True,
    }
    printed = " ".join(invoke("verdict", tmp_path / "run").stdout.split())
    assert (
        "amended after these data, on 2027-01-05. As registered, the verdict is INCONCLUSIVE. That was too" in printed
    )
    rewritten = run(BED.replace("> 1000", "> -1000"))
    assert (rewritten["registered_verdict"], rewritten["exploratory"]) == (None, True)


def test_an_amendment_before_the_data_is_the_registered_plan(run):
    result = run(BED + AMENDMENT)
    assert (result["verdict"], result["registered_verdict"], result["exploratory"]) == ("BOUNDED", "BOUNDED", False)
    assert "the entry has changed since this run recorded it" in run(BED)["departures"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("date = 2027-01-05\n", "", "amendments.0.date"),
        ('"That was too much to ask."', '""', "amendments.0.reason"),
        ("contrasts.level", "contrasts.D", "amendments.0: contrasts.D: this is declared already"),
        ("hi(level)", "hi(lever)", "amendments.0: rules.0.when: 'lever'"),
        ("rules =", "rulez =", "amendments.0: rulez: unknown key"),
        ("rules =", 'bed = "other"\nrules =', "amendments.0: bed: this cannot be amended"),
    ],
)
def test_a_bad_amendment_is_named(tmp_path, old, new, cause):
    (tmp_path / "mine.toml").write_text(BED + AMENDMENT.replace(old, new))
    assert cause in refusal("prereg", "show", tmp_path / "mine.toml")


@pytest.mark.parametrize("bed", sorted(BEDS.keys() - {"binding", "repair"}))
def test_a_stored_hash_of_the_whole_file_is_recognised(bed):
    recorded = json.loads((ROOT / "results" / "smollm2-1.7b" / "manifest.json").read_text())["registry"][bed]
    assert (
        f'{recorded} = "{find_bed(bed).entry.versions[0].hash}"' in (ROOT / "prereg" / "stored_hashes.toml").read_text()
    )


def test_a_released_folders_custom_bed_can_be_reworded(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "run")
    before = as_json("verdict", folder)["my_bed"]
    (tmp_path / "new.toml").write_text((folder / "beds" / "my_bed.toml").read_text().replace("judgement", "opinion"))
    after = as_json("bed", tmp_path / "new.toml", "--items", 1, "--pool", folder / "pool.jsonl", *on(MODEL, folder))
    assert after["departures"] == before["departures"]
    assert not any("changed" in reason for reason in after["departures"])
    assert [amendment["after_data"] for amendment in after["amendments"]] == [True]


@pytest.mark.parametrize("bed", WITHDRAWN)
def test_a_withdrawn_bed_says_why(bed):
    for command in (
        ["bed", bed],
        ["prereg", "show", bed],
        ["verdict", ROOT / "results" / "smollm2-1.7b", "--bed", bed],
    ):
        assert f"The bed {bed} is withdrawn: " in refusal(*command)


def test_a_withdrawn_beds_rows_still_open(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "run")
    frame, stored = kvsplice.load_run(folder), measurements(folder)
    assert frame.surprisal.count() == sum("surprisal" in row for row in stored.values()) > 0
    assert "off_repeat" in invoke("export", folder).stdout
    for item, cell, probe in [
        ("main-000", "off_repeat", "surprisal"),
        ("improbable-000", "improbable_own", "fit_words"),
    ]:
        shown = as_json("show", folder, "--item", item, "--cell", cell, "--model", MODEL)
        assert probe in [row["probe"] for row in shown["answers"]]
    assert "fit_visible_words" in invoke("show", folder, "--model", MODEL).stdout

    figures = json.loads((folder / "verdicts" / "mechanism.json").read_text())["readouts"]["words"]["contrasts"]
    assert "mechanism is withdrawn" in invoke("verdict", folder, "--write").stderr
    after = json.loads((folder / "verdicts" / "mechanism.json").read_text())
    assert (after["verdict"], after["readouts"]["words"]["contrasts"]) == ("WITHDRAWN", figures)
