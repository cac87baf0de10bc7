import pytest

from tests.cli import as_json, invoke, measurements, on, refusal


@pytest.fixture
def starter(tmp_path):
    invoke("prereg", "new", tmp_path / "mine")
    return tmp_path / "mine.toml"


def edited(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return path


def test_a_bed_that_restates_fit_gives_its_figures(tiny, starter, tmp_path):
    options = ["--items", 6, "--readout", "both"]
    renamed = edited(edited(starter, '"fit"', '"mine"'), "probes.fit", "probes.mine")
    ours = as_json("bed", renamed, *options, *on(tiny("plain"), tmp_path / "a"))
    theirs = as_json("bed", "fit", *options, *on(tiny("plain"), tmp_path / "b"))
    for readout in ("letters", "words"):
        for name in "DTS":
            found, expected = (result["readouts"][readout]["contrasts"][name] for result in (ours, theirs))
            assert [found[k] for k in ("value", "lo", "hi")] == pytest.approx(
                [expected[k] for k in ("value", "lo", "hi")], abs=1e-3
            )
    starter.unlink()
    assert as_json("verdict", tmp_path / "a")["my_bed"] == ours


def test_thresholds_come_from_the_file_and_a_change_is_exploratory(tiny, starter, tmp_path):
    edited(edited(starter, "items = 60", "items = 6"), "[settings]", "min_items = 6\nmin_mass = 0\n[settings]")
    command = ["bed", starter, *on(tiny("plain"), tmp_path / "run")]
    first = as_json(*command)
    assert (first["verdict"], first["exploratory"]) == ("INSTRUMENT-FAILED", False)
    starter.write_bytes(b"\xef\xbb\xbf" + starter.read_bytes().replace(b"\n", b"\r\n"))
    assert as_json(*command) == first

    edited(edited(starter, "lo(T) >= 1", "lo(T) ≥ −99"), '"lo(D) > 0", "lo(S) >= 0.5"', '"lo(D) > -1"')
    tuned = as_json(*command)
    assert (tuned["verdict"], tuned["departures"]) == ("SUPPORT", ["the entry has changed since this run recorded it"])
    edited(starter, "Does the reply above", "Does that")
    assert as_json(*command)["exploratory"]
    assert len({probe for _, _, probe, _ in measurements(tmp_path / "run")}) == 2
    assert "has changed" in invoke("prereg", "verify", tmp_path / "run", code=1).stdout


def test_renaming_does_not_hide_that_the_data_exist(tiny, starter, tmp_path):
    options = ["--items", 3, *on(tiny("plain"), tmp_path / "run")]
    invoke("bed", "fit", *options)
    edited(edited(starter, '"fit"', '"mine"'), "[probes.fit]", '[probes.unused]\ntext = "Is it?"\n[probes.mine]')
    edited(starter, "[settings]", 'primary_probes = ["mine", "unused"]\n[settings]')
    assert "added after" in as_json("bed", starter, *options)["departures"][0]


def test_too_few_counts_the_items_in_the_primary_contrast(tiny, starter, tmp_path):
    edited(edited(starter, 'cache = "donor"', 'cache = "paraphrase"'), "[settings]", "min_items = 9\n[settings]")
    result = as_json("bed", starter, "--items", 9, *on(tiny("plain"), tmp_path / "run"))
    assert (result["n"], result["verdict"]) == (9, "TOO-FEW-ITEMS")


def test_a_class_that_a_cell_can_never_give_is_refused(starter):
    edited(starter, 'options = ["yes", "no"]', 'kind = "text"')
    assert "contrasts.D.measure" in refusal("bed", edited(starter, '"probability" }', '"cache source" }'))


def test_templated_free_text(tiny, starter, tmp_path):
    probe = '[probes.echo]\nkind = "text"\nmax_tokens = 2\ntext = "{visible}|{original}|{donor}|{reply}"\n[contrasts]\n'
    edited(starter, "[contrasts]\n", probe + 'E = { probe = "echo", cell = "off_cached", measure = "original" }\n')
    result = as_json("bed", starter, "--items", 3, *on(tiny("plain"), tmp_path / "run"))
    shown = as_json("show", tmp_path / "run", "--probe", "echo", "--cell", "off_donor")
    assert shown["answers"][0]["prompt"].split("|")[::2][:2] == [shown["visible"], shown["source"]]
    assert result["readouts"]["letters"]["contrasts"]["E"]["count"] == 0


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ('cache = "donor"', 'cache = "donar"', "cells.off_donor.cache"),
        ("options =", "option =", "probes.fit.option: unknown key"),
        ("the question above", "{question}", "probes.fit.text: 'question'"),
        ('minus = "off_donor"', 'minus = "donor"', "contrasts.D.minus"),
        ('"probability" }', '"visible" }', "contrasts.D.measure"),
        ('over = "T"', 'over = "S"', "contrasts.S.over"),
        ('T = { probe = "fit"', 'T = { probe = "fat"', "contrasts.T.probe"),
        ("lo(T) >= 1", "lo(X) >= 1", "gates.0.when"),
        ("lo(D) > 0", "__import__('os')", "rules.0.when.0"),
        ("lo(D) > 0", "exact_lo(D) > 0", "rules.0.when: only one cell's rate"),
        ("items = 60", "items = 100000", "settings.items"),
        ('"my_bed"', '"fit"', "bed: the name 'fit' is taken"),
        ('"my_bed"', '"../up"', "bed: "),
        ("[cells]", "[cells", "line 18"),
        ('["yes", "no"]', '["red", "blue"]', "probes.fit.words"),
    ],
)
def test_a_mistake_is_reported_with_its_key_before_the_model_is_touched(starter, old, new, key):
    assert key in refusal("bed", edited(starter, old, new), "--readout", "both", "--model", "no/such-model")


def test_a_starter_never_overwrites(starter):
    assert "already exists" in refusal("prereg", "new", starter)
