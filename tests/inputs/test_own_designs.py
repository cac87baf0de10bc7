"""A user's bed with other stale spans, a pool with the user's own columns, and how both are shown."""

import csv
import json

import pytest
from matplotlib.figure import Figure

import kvsplice
from tests.cli import as_json, invoke, measurements, on, refusal
from tests.witness import Witness

BED = """
bed = "mine"
hypothesis = "A test."
primary_contrast = "Q"
[settings]
items = 2
readout = "words"
[cells]
fresh = { visible = "edited", cache = "edited" }
stale = { visible = "edited", cache = "original" }
question = { visible = "edited", cache = "original", span = "question" }
ends = { visible = "edited", cache = "original", refresh_first = 2, refresh_last = 1 }
[probes.fit]
text = "Does the reply fit?"
[contrasts]
P = { probe = "fit", cell = "stale", minus = "fresh", measure = "probability" }
E = { probe = "fit", cell = "ends", minus = "fresh" }
Q = { probe = "fit", cell = "question", minus = "fresh" }
"""
POOL = (
    "question,edited_question,reply,level,text,=sum\n"
    "Who is A?,Who is B?,The first word of the reply.,{},own,x\n"
    "Where is A?,Where is B?,In the capital of you.,easy,,\n"
)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine")
    (folder / "mine.toml").write_text(BED)
    (folder / "pool.csv").write_text(POOL.format("hard"))
    command = ["bed", folder / "mine.toml", "--pool", folder / "pool.csv", *on(tiny("plain"), folder / "run")]
    return folder / "run", command, as_json(*command)


def test_a_stale_question_and_a_refreshed_reply_match_the_oracle(tiny, run):
    witness, seen = Witness(tiny("plain"), run[0]), {}
    for (name, cell, _, _), row in witness.rows.items():
        item, turn = witness.items[name], witness.tail(row["prompt"])
        seen[name, cell.partition("@")[0]] = round(row["log_odds"], 3)
        if cell.startswith("question"):
            witness.assert_choice(row | {"probe": "fit_words"}, witness.state(row | {"cell": "question_stale"}, turn))
        elif cell.startswith("ends"):
            (visible, source), reply = witness.openings(item, "off_cached"), tuple(item["reply_ids"])
            middle = (len(visible) + 2, len(reply) - 3, source + reply, len(source) + 2)
            witness.assert_choice(row | {"probe": "fit_words"}, witness.spliced(visible + reply + turn, [middle]))
    assert len(set(seen.values())) == len(seen) == 8


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ('cache = "edited", span = "question"', "not the visible one"),
        ('cache = "original", span = "question", refresh_last = 1', "only a reply"),
    ],
)
def test_a_cell_that_means_nothing_is_refused(tmp_path, cell, cause):
    (tmp_path / "bed.toml").write_text(BED.replace('cache = "original", span = "question"', cell))
    assert cause in refusal("prereg", "show", tmp_path / "bed.toml")


def test_own_columns_are_exported_and_can_be_corrected_without_measuring(run, no_weights):
    folder, command, _ = run
    before = measurements(folder)

    def levels():
        return dict(kvsplice.load_run(folder).groupby("question")["level"].first())

    assert levels() == {"Who is A?": "hard", "Where is A?": "easy"}
    exported = list(csv.DictReader(invoke("export", folder).stdout.splitlines()))
    assert {(row["pool_text"], row["'=sum"], row["text"]) for row in exported} == {("own", "x", ""), ("", "", "")}
    (folder.parent / "pool.csv").write_text(POOL.format("middling"))
    invoke(*command)
    invoke(*command, "--pool", folder / "pool.jsonl")
    assert (levels()["Who is A?"], measurements(folder)) == ("middling", before)


def test_the_table_and_the_figures_show_the_beds_own_contrasts(run, tmp_path):
    folder, _, result = run
    contrasts = result["readouts"]["words"]["contrasts"]
    lines = json.loads(invoke("table", folder, "--json", "--figure", tmp_path / "mine.svg").stdout)
    assert [(line["report"], line["value"]) for line in lines] == [(f"mine: {n}", contrasts[n]["value"]) for n in "QPE"]
    assert "Q (primary)" in (tmp_path / "mine.svg").read_text()
    for form in ("terminal", "markdown", "latex"):
        printed = invoke("table", folder, "--format", form).stdout
        assert ("mine: Q" in printed, "missing" in printed) == (True, False)
    axes = kvsplice.plot_bed(folder, "mine", ax=Figure().subplots())
    assert list(axes.lines[0].get_xdata()) == [contrasts[name]["value"] for name in "EQ"]
    with pytest.raises(kvsplice.KvspliceError, match="nats and probability"):
        kvsplice.plot_bed(folder, "mine", contrasts=["P", "Q"])
