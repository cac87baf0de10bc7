"""The beds on distance, operands and reasoning, against plain transformers."""

import re

import pytest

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
