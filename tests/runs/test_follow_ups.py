"""The beds that go past the study, against plain transformers."""

import re

import pytest
from click.testing import CliRunner

from tests import check_stored_run
from tests.cli import as_json, invoke, items, measurements, on, refusal
from tests.oracle import Oracle
from tests.witness import NATS, Witness


@pytest.fixture(scope="module")
def model(tiny):
    return tiny("plain", seed=3)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("follow-ups") / "run"
    invoke("bed", "distance", "reason", "--items", 2, "--readout", "words", *on(model, out))
    return out


@pytest.fixture(scope="module")
def witness(model, folder):
    return Witness(model, folder)


def test_exchanges_stand_between_the_reply_and_the_probe(witness):
    row = witness.rows["main-001", "off_cached", "fit_after_1_words", 0]
    turns = ["question", "SENTINEL", "I am going to make some tea.", "Enjoy your tea.", row["prompt"]]
    witness.assert_choice(row, witness.state(row, witness.encode(witness.render(*turns).partition("SENTINEL")[2])))


def test_reasoning_is_begun_and_concluded_in_one_turn(witness):
    row = witness.rows["main-001", "off_cached", "fit_reasoned_words", 0]
    past = witness.state(row, witness.tail(row["prompt"]) + witness.encode("The question asks"))
    trace = witness.greedy(past, 128, witness.stops)
    assert (tuple(row["token_ids"]), row["text"]) == (trace, "The question asks" + witness.tokenizer.decode(trace))
    closed = witness.extend(
        past, trace + witness.encode("\n\nSo, does the reply answer the question (Yes or No)? Answer:")
    )
    assert row["log_odds"] == pytest.approx(witness.log_odds(closed, *witness.encode(" Yes No")), abs=NATS)


@pytest.mark.parametrize(("bed", "rows"), [("binding", 46), ("repair", 32)])
def test_every_cell_of_binding_and_repair(model, tmp_path, bed, rows):
    invoke("bed", bed, "--items", 1, *on(model, tmp_path))
    witness = Witness(model, tmp_path)
    assert len(witness.rows) == rows
    for row in witness.rows.values():
        witness.assert_choice(row, witness.varied_state(row, witness.tail(row["prompt"])))
    checked = CliRunner().invoke(check_stored_run.main, [str(tmp_path), "--follow-ups"])
    assert (checked.exit_code, checked.stdout.partition(":")[0]) == (0, f"{bed}, n = {rows // 2}")
    invoke("report", tmp_path, "--out", tmp_path / "report.html")


def test_binding_quotes_the_questions_that_it_names(model, tmp_path):
    invoke("bed", "binding", "--items", 1, *on(model, tmp_path))
    asked = {(cell, probe): row["prompt"] for (_, cell, probe, order), row in measurements(tmp_path).items() if order}
    own, second = "Which city is the capital of Italy?", "In which city does the Colosseum stand?"
    shown, unrelated = "Which hopping animal carries its young in a pouch?", "Who formulated the three laws of motion?"
    expected = {
        ("off_cached", "fit_visible"): [shown],
        ("off_cached", "fit_old"): [own],
        ("off_cached", "fit_absent"): [unrelated],
        ("off_cached", "written_for"): [second, own],
        ("later_off_cached", "last_fits_earlier"): [unrelated],
        ("later_answered", "last_fits_earlier"): [second],
    }
    assert {key: re.findall(r'"(.*?)"', asked[key]) for key in expected} == expected


def test_show_marks_only_the_tokens_that_a_repair_leaves_stale(model, tmp_path):
    invoke("bed", "repair", "--items", 1, "--readout", "words", *on(model, tmp_path))
    shown = as_json("show", tmp_path, "--cell", "off_cached_first_2")
    assert [token["id"] for token in shown["tokens"] if token["stale"]] == items(tmp_path)["reworded-000"]["reply_ids"][
        2:
    ]


def test_a_bed_that_cannot_use_a_pool_says_so(model, tmp_path):
    (tmp_path / "pool.csv").write_text("question\nWho is A?\nWho is B?\nWho is No?\n")
    options = ["--items", 1, "--pool", tmp_path / "pool.csv", *on(model, tmp_path / "run")]
    assert "--pool does not apply" in refusal("bed", "binding", *options)
    assert "needs the pool column paraphrase" in refusal("bed", "repair", *options)


def test_an_operands_sentence_is_swapped(tiny, tmp_path):
    model = tiny("plain", template=False)
    invoke("bed", "operand", "--items", 3, *on(model, tmp_path))
    oracle, sums = Oracle(model), items(tmp_path)
    for (name, cell, _, _), row in measurements(tmp_path).items():
        item = sums[name]
        lead, donor = item["document"]["lead"], "donor_" * (cell == "swap")
        assert all(int(x) + int(a) == int(y) for x, a, y in re.findall(r"(\d+)\D+(\d+)\D+(\d+)\.\n", lead))
        source = oracle.encode(f"{lead}x = {item[donor + 'x']}. y = x + {item[donor + 'a']}.")
        ids = oracle.encode(f"{lead}x = {item['x']}. y = x + {item['a']}.{row['prompt']}")
        start = len(oracle.encode(f"{lead}x = {item['x']}."))
        past = oracle.spliced(ids, [(start, len(source) - start, source, start)])
        assert tuple(row["token_ids"]) == oracle.greedy(past, 4, [oracle.tokenizer.eos_token_id])


def test_a_custom_bed_keeps_a_name_that_a_later_bed_took(tiny, tmp_path):
    invoke("prereg", "new", tmp_path / "mine.toml")
    (tmp_path / "mine.toml").write_text((tmp_path / "mine.toml").read_text().replace('"my_bed"', '"distance"'))
    options = ["--items", 1, *on(tiny("plain"), tmp_path / "run")]
    first = as_json("bed", tmp_path / "mine.toml", *options)
    invoke("bed", "own", *options)
    assert "another bed named 'distance'" in refusal("bed", "distance", *options)
    assert as_json("verdict", tmp_path / "run")["distance"] == first


def test_a_bed_with_items_of_its_own_leaves_the_dropped_questions_to_the_others(model, tmp_path):
    dropped = as_json("bed", "fit", "--items", 1, *on(model, tmp_path))["dropped"]
    assert any(dropped.values())
    assert as_json("bed", "binding", "--items", 1, *on(model, tmp_path))["dropped"] == {}
    assert as_json("verdict", tmp_path)["fit"]["dropped"] == dropped
