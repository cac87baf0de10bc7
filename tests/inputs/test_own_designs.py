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
            witness.assert_choice(row | {"probe": "fit_words"}, witness.with_stale_question(item, turn))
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


def test_a_stale_question_is_stale_from_its_first_token_to_its_last(tiny, run):
    shown = as_json("show", run[0], "--cell", "question")
    assert "".join(token["text"] for token in shown["tokens"] if token["stale"]) == shown["visible"]


def test_a_stored_question_cell_keeps_its_meaning_and_its_registration(tiny, tmp_path):
    """A released folder has the rows of `span = "differing"`, and a copy of the bed that calls that "question"."""
    folder = tmp_path / "run"
    (tmp_path / "pool.csv").write_text(POOL.format("hard"))
    (tmp_path / "mine.toml").write_text(BED.replace('span = "question"', 'span = "differing"'))
    command = ["bed", tmp_path / "mine.toml", "--pool", tmp_path / "pool.csv", *on(tiny("plain"), folder)]
    before, manifest = as_json(*command), json.loads((folder / "manifest.json").read_text())
    # The release gave this bed this hash, and its cell this name.
    assert before["entry_hash"] == "6e26b8398f7fb523318ebafd28ed07955fe61149d58555e96579af53876f2095"
    assert "question@d967a705" in before["readouts"]["words"]["cells"].popitem()[1]
    del manifest["beds"]["mine"]["question_span"], manifest["beds"]["mine"]["copy_hash"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "beds" / "mine.toml").write_text(BED)
    stored = as_json("verdict", folder)["mine"]
    assert (stored["n"], stored["exploratory"]) == (2, before["exploratory"])
    assert stored["readouts"]["words"]["contrasts"] == before["readouts"]["words"]["contrasts"]

    (tmp_path / "mine.toml").write_text(BED)
    again = as_json(*command)
    assert "the entry has changed since this run recorded it" in again["departures"]
    assert (
        again["readouts"]["words"]["contrasts"]["Q"]["value"] != stored["readouts"]["words"]["contrasts"]["Q"]["value"]
    )


def test_a_new_bed_has_no_amendment_that_its_author_did_not_make(run):
    assert run[2]["amendments"] == []
    assert "amended" not in invoke("verdict", run[0], "--verbose").stdout


def test_scored_answers_are_exported_and_not_called_free_text(tiny, tmp_path):
    bed = BED.replace('text = "Does the reply fit?"', 'kind = "answers"\ntext = "Again?"\noptions = ["{reply}", "No"]')
    (tmp_path / "mine.toml").write_text(bed)
    (tmp_path / "pool.csv").write_text(POOL.format("hard"))
    printed = invoke(
        "bed", tmp_path / "mine.toml", "--pool", tmp_path / "pool.csv", *on(tiny("plain"), tmp_path / "run")
    )
    assert ("scored answers" in printed.stdout, "free text" in printed.stdout) == (True, False)
    rows = list(csv.DictReader(invoke("export", tmp_path / "run").stdout.splitlines()))
    assert len(rows) == 8
    assert all((row["first_answer"], row["second_answer"]) == (row["reply"], "No") for row in rows)
