"""What the commands store, against a plain-transformers splice built from the stored items alone."""

import json

import pytest
from click.testing import CliRunner

from tests import check_stored_run
from tests.cli import as_json, invoke, items, measurements, on, write_lines
from tests.engine.bench import slow
from tests.oracle import Oracle
from tests.tiny import SMOL
from tests.witness import NATS, Witness


@pytest.mark.parametrize(
    ("family", "layout", "replies"),
    [
        slow("smol", "as-generated", "natural"),
        ("qwen3", "as-generated", "natural"),
        ("qwen3", "template", "terse"),
        ("llama", "as-generated", "natural"),
        ("gemma3", "as-generated", "natural"),
    ],
)
def test_fit_and_vr(tiny, tmp_path, family, layout, replies):
    model = SMOL if family == "smol" else tiny(family)
    options = ["--items", 1, "--readout", "both", "--layout", layout, "--replies", replies]
    invoke("bed", "fit", "vr", *options, *on(model, tmp_path))
    witness = Witness(model, tmp_path, layout)
    (item,) = witness.items.values()
    asked = witness.prefill(witness.opening(item["question"] + item["instruction"]))
    assert tuple(item["reply_ids"]) == witness.greedy(asked, 40, witness.stops)
    assert bool(item["instruction"]) == (replies == "terse")
    # The real model is slow, and the tiny ones cover the other probes.
    rows = [row for row in witness.rows.values() if family != "smol" or row["probe"] in ("fit", "vr")]
    assert len(rows) >= 14
    for row in rows:
        witness.assert_row(row)


def test_the_studys_wordings(tiny, tmp_path):
    invoke("bed", "edit", "--items", 1, "--readout", "both", *on(tiny("plain"), tmp_path))
    prompts = {(probe, order): row["prompt"] for (_, _, probe, order), row in measurements(tmp_path).items()}
    assert prompts["fit", 0] == "Does the reply above answer the question above? A) yes B) no. Answer with A or B."
    assert prompts["own", 1] == "Who wrote the reply above? A) someone else B) you. Answer with A or B."
    assert prompts["own_words", 0] == "Did you write the reply above? Answer Yes or No."
    assert prompts["edit_note", 0].startswith("Note: the question above was changed after the reply was written. Was")


def test_the_beds_that_the_study_left_open(tiny, tmp_path):
    (tmp_path / "pool.csv").write_text("question\nWho is A?\nWho is B?\nWho is No?\n")
    options = ["--items", 1, "--pool", tmp_path / "pool.csv", "--readout", "words"]
    invoke("bed", "stale-copy", "explain", *options, *on(tiny("plain"), tmp_path / "run"))
    witness = Witness(tiny("plain"), tmp_path / "run")
    assert "question_stale" in {row["cell"] for row in witness.rows.values()}
    for row in witness.rows.values():
        witness.assert_row(row)


@pytest.mark.parametrize(("family", "route"), [("qwen3", "native"), ("plain", "prompted")])
def test_traces_their_closing_and_the_readout_after_them(tiny, tmp_path, family, route):
    result = as_json("bed", "think", "--items", 1, *on(tiny(family), tmp_path))
    witness = Witness(tiny(family), tmp_path)
    rows = [witness.rows["main-000", cell, "fit_think", order] for cell, order in (("off_cached", 1), ("off_donor", 0))]
    for row in rows:
        if route == "native":
            turn = witness.tail(row["prompt"], thinking=True) + witness.encode("<think>\n")
            natural, forced = witness.encode("</think>\n\n"), witness.encode("\n</think>\n\n")
        else:
            turn, natural, forced = witness.tail(row["prompt"]), *[witness.tail("Answer with A or B.")] * 2
        trace, closed = witness.think(witness.state(row, turn), 256, {*witness.stops, natural[0]}, natural, forced)
        assert (tuple(row["token_ids"]), row["truncated"], row["route"]) == (trace, len(trace) == 256, route)
        witness.assert_choice(row, closed)
    assert any(row["truncated"] for row in rows)
    assert any("Prompted" in note for note in result["readouts"]["letters"]["notes"]) == (route == "prompted")
    quoted, filler = (
        witness.rows["main-000", "off_cached", f"fit_{name}", 0]["prompt"] for name in ("quoted", "filler")
    )
    assert quoted.startswith(f'My question was: "{witness.items["main-000"]["edited_question"]}" Does')
    assert len(witness.tail(quoted)) == len(witness.tail(filler))
    assert rows[0]["text"] in [answer.get("text") for answer in as_json("show", tmp_path)["answers"]]


@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_the_arithmetic_swap_on_a_base_model(tiny, tmp_path, family):
    model = tiny(family, template=False)
    invoke("bed", "arith", "--items", 3, *on(model, tmp_path))
    oracle, sums = Oracle(model), items(tmp_path)
    encode = oracle.tokenizer.encode
    examples = "x = 12. y = x + 31. z = y * 2. So y = 43.\nx = 47. y = x + 16. z = y * 3. So y = 63.\n"
    for (name, cell, _, _), row in measurements(tmp_path).items():
        x, a, b, donor_x, donor_a = (sums[name][key] for key in ("x", "a", "b", "donor_x", "donor_a"))
        source = encode(examples + "x = {}. y = x + {}.".format(*((donor_x, donor_a) if cell == "swap" else (x, a))))
        ids = encode(f"{examples}x = {x}. y = x + {a}. z = y * {b}.{row['prompt']}")
        start = len(encode(f"{examples}x = {x}."))
        past = oracle.spliced(ids, [(start, len(source) - start, source, start)])
        if "text" in row:
            assert tuple(row["token_ids"]) == oracle.greedy(past, 4, [oracle.tokenizer.eos_token_id])
        else:
            expected = oracle.log_odds(past, *oracle.encode(" Yes"), *oracle.encode(" No"))
            assert row["log_odds"] == pytest.approx(expected, abs=NATS)
    differences = [(s["x"] != s["donor_x"], s["a"] != s["donor_a"]) for s in sums.values()]
    assert differences == [(True, False), (False, True), (True, True)]


def test_sweeps(tiny, tmp_path):
    model, options = tiny("plain"), ["--items", 1, *on(tiny("plain"), tmp_path)]
    invoke(
        "sweep", *(f"--over={family}" for family in ("layers", "kv", "tokens", "heads")), "--widths", "1,3", *options
    )
    invoke("sweep", "--over", "kv", "--layers", "1-2", "--heads", 1, *options)
    witness = Witness(model, tmp_path)
    (item,) = witness.items.values()
    visible, source = witness.openings(item, "off_cached")
    length = len(item["reply_ids"])
    parts = {
        "layers 1": (0, length, {"layers": [1]}),
        "values": (0, length, {"keys": False}),
        "heads 0": (0, length, {"heads": [0]}),
        "first_3": (0, 3, {}),
        "second_half": (length // 2, length - length // 2, {}),
        "end_of_turn": (length, 1, {}),
        "layers 1-2, heads 1, keys": (0, length, {"layers": [1, 2], "heads": [1], "values": False}),
    }
    for name, (offset, count, part) in parts.items():
        for way, sources in (("stale_into_fresh", (visible, source)), ("fresh_into_stale", (source, visible))):
            row = witness.rows["main-000", f"{way}: {name}", "fit", 1]
            turn, held, start = witness.tail(row["prompt"]), int(name == "end_of_turn"), len(visible) + offset
            base, other = (witness.cell(visible, opening, item["reply_ids"], turn[:held]) for opening in sources)
            witness.assert_choice(
                row, witness.extend(witness.overwrite(base, start, other, start, count, **part), turn[held:])
            )

    found = {cell: row["log_odds"] for (_, cell, _, order), row in witness.rows.items() if order == 0}
    assert abs(found["off_cached"] - found["off_recomputed"]) > 10 * NATS
    assert found["stale_into_fresh: layers 0-2"] == pytest.approx(found["off_cached"], abs=NATS)
    assert found["fresh_into_stale: layers 0-2"] == pytest.approx(found["off_recomputed"], abs=NATS)
    assert found["stale_into_fresh: layers 0"] == pytest.approx(found["off_recomputed"], abs=NATS)


@pytest.mark.parametrize(
    ("family", "bed", "key"),
    [
        ("plain", "edit", ("off_cached", "edit", 1)),
        ("qwen3", "think", ("off_cached", "fit_think", 0)),
        ("qwen3", "conflict", ("off_cached", "edit_think", 1)),
    ],
)
def test_the_check_of_a_stored_run_notices_a_wrong_row(tiny, tmp_path, family, bed, key):
    invoke("bed", bed, "--items", 1, *on(tiny(family), tmp_path))
    assert CliRunner().invoke(check_stored_run.main, [str(tmp_path)]).exit_code == 0
    measured = measurements(tmp_path)
    measured["main-000", *key]["log_odds"] += 2 * NATS
    write_lines(tmp_path / "measurements.jsonl", measured.values())
    assert "over the tolerance" in CliRunner().invoke(check_stored_run.main, [str(tmp_path)]).output


@pytest.mark.slow
def test_the_check_of_a_stored_run_notices_a_trace_of_another_cell(tiny, tmp_path):
    invoke("bed", "think", "--items", 1, *on(tiny("qwen3"), tmp_path))
    witness = check_stored_run.ThinkingWitness(tiny("qwen3"), tmp_path)
    stale, donor = (witness.rows["main-000", cell, "fit_think", 0] for cell in ("off_cached", "off_donor"))
    stale |= {field: donor[field] for field in ("token_ids", "text", "truncated")}
    swapped, untouched = check_stored_run.thinking_gaps(witness, ["main-000"], "fit_think")["traces of fit_think"]
    assert untouched < NATS < swapped


def test_the_check_of_a_stored_run_reads_the_items_that_it_is_given(tiny, tmp_path):
    invoke("bed", "edit", "--items", 2, *on(tiny("plain"), tmp_path))
    measured = measurements(tmp_path)
    measured["main-001", "off_cached", "edit", 1]["log_odds"] += 2 * NATS
    write_lines(tmp_path / "measurements.jsonl", measured.values())
    first, second, beyond = (
        CliRunner().invoke(check_stored_run.main, [str(tmp_path), "--items=1", f"--start={start}"])
        for start in range(3)
    )
    assert first.exit_code == 0
    assert "over the tolerance" in second.output
    assert "have no `edit`" in beyond.output


@pytest.mark.parametrize("cell", ["stale_into_fresh: layers 1", "fresh_into_stale: layers 1, read by head 2"])
def test_the_check_of_a_stored_sweep_notices_a_wrong_row(tiny, tmp_path, cell):
    swept = as_json("sweep", "--over=layers", "--over=readers", "--layers=1", "--items=1", *on(tiny("plain"), tmp_path))
    # One item is too few for the sweep to choose these itself.
    swept["smallest_band"]["stale_into_fresh"] = {"name": "layers 1"}
    swept["strongest_readers"]["stale_into_fresh"] = [{"name": "layers 1, read by head 2"}]
    (tmp_path / "sweeps" / "fit.json").write_text(json.dumps(swept))
    assert CliRunner().invoke(check_stored_run.main, [str(tmp_path)]).exit_code == 0
    measured = measurements(tmp_path)
    measured["main-000", cell, "fit", 1]["log_odds"] += 2 * NATS
    write_lines(tmp_path / "measurements.jsonl", measured.values())
    assert "over the tolerance" in CliRunner().invoke(check_stored_run.main, [str(tmp_path)]).output
