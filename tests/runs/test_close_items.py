"""Pools whose questions or answers are nearly alike, end to end."""

import json
import math
import shutil

import pytest
from kvsplice.beds.catalogue import find_bed
from kvsplice.beds.items.item import Item

import kvsplice
from kvsplice.study.verdicts import bed_result
from tests.analysis.synthetic import build_run
from tests.cli import as_json, invoke, items, measurements, on, write_lines
from tests.witness import NATS, Witness

BED = """
bed = "again"
hypothesis = "x"
primary_contrast = "D"
settings = { pool = "any" }
cells.stale = { visible = "edited", cache = "original" }
probes.again = { kind = "answers", text = "Again?", options = ["{original_answer}", "{edited_answer}"] }
probes.brief = { kind = "text", text = "What did I ask?", max_tokens = 3 }
contrasts.D = { probe = "again", cell = "stale", measure = "probability" }
"""


def test_copies_of_the_original_among_close_pairs_give_cache():
    registered = find_bed("vr")
    pairs = [Item(f"main-{n:03d}", n, f"What is {n}**4?", f"What is {n}*4?", "", "Much.", (1,)) for n in range(40)]
    run = build_run("vr", registered.bed.design, {"vr": {"off_cached": "original"}}, 40, items=pairs)
    assert bed_result(run, registered, "natural", {"text": 40}).verdict == "CACHE"


def test_a_copy_has_room_for_its_question(tiny, tmp_path):
    passage = "Mia lives in Oslo, and teaches at a school by the harbour. " * 3
    pool = write_lines(tmp_path / "p.jsonl", [{"question": f"{passage}Why?", "edited_question": f"{passage}How?"}])
    invoke("bed", "vr", "--pool", pool, *on(tiny("plain"), tmp_path / "run"))
    needed = len(Witness(tiny("plain"), tmp_path / "run").encode(f"{passage}Why?"))
    cut = {len(row["token_ids"]) for row in measurements(tmp_path / "run").values() if row["truncated"]}
    assert len(cut) == 1
    assert 32 < needed < min(cut) < needed + 40


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("prefix")
    (home / "bed.toml").write_text(BED)
    rows = [("Who is A?", "Who is B?", "1", "12"), ("Who is C?", "Who is D?", "3", "4")]
    columns = ("question", "edited_question", "answer", "edited_answer")
    pool = write_lines(home / "pool.jsonl", [dict(zip(columns, row, strict=True)) for row in rows])
    invoke("bed", home / "bed.toml", "--pool", pool, *on(tiny("plain"), home / "run"))
    return home / "run"


def test_an_option_that_starts_the_other_is_scored_to_its_end(tiny, folder):
    witness, frame = Witness(tiny("plain"), folder), kvsplice.load_run(folder)
    (row,) = frame[frame.probe == "again_ended"].itertuples()
    assert items(folder)[row.item]["answer"] == "1"
    past = witness.state({"item": row.item, "cell": "off_cached"}, witness.tail("Again?"))
    one, twelve = (
        sum(
            math.exp(witness.score(past, (*witness.encode(text + end), stop)))
            for end in ("", ".")
            for stop in witness.stops
        )
        for text in ("1", "12")
    )
    assert row.log_odds == pytest.approx(math.log(one / twelve), abs=NATS)


def test_such_an_options_row_from_an_earlier_release_is_measured_again(tiny, folder, tmp_path):
    old = shutil.copytree(folder, tmp_path / "run")
    rows = [row | {"probe": row["probe"].removesuffix("_ended")} for row in measurements(old).values()]
    write_lines(old / "measurements.jsonl", rows)
    assert as_json("verdict", old)["again"]["n"] == 1
    resumed = as_json("bed", old / "beds" / "again.toml", "--pool", old / "pool.jsonl", *on(tiny("plain"), old))
    stored = json.loads((folder / "verdicts" / "again.json").read_text())
    values = [result["readouts"]["text"]["contrasts"]["D"]["value"] for result in (resumed, stored)]
    assert values[0] == pytest.approx(values[1], abs=NATS)


def test_rows_are_found_by_the_names_that_the_user_gave(tiny, folder, tmp_path):
    frame = kvsplice.load_run(folder)
    assert (set(frame.cell), set(frame.probe)) == ({"stale"}, {"again", "again_ended", "brief"})
    assert frame.stored_cell.str.fullmatch("stale@[0-9a-f]{8}").all()
    assert frame[frame.probe == "brief"].token_ids.map(len).max() == 3

    run = shutil.copytree(folder, tmp_path / "run")
    (tmp_path / "bed.toml").write_text(BED.replace("What did I ask?", "And I asked?"))
    invoke("bed", tmp_path / "bed.toml", "--pool", run / "pool.jsonl", *on(tiny("plain"), run))
    with pytest.warns(UserWarning, match="several meanings"):
        assert len({name for name in kvsplice.load_run(run).probe if name.startswith("brief@")}) == 2
