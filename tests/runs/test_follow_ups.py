"""The beds on the mechanism, distance, operands and reasoning, against plain transformers."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch

from tests.cli import as_json, invoke, items, lines, measurements, on, refusal, write_lines
from tests.oracle import Oracle
from tests.witness import NATS, Witness


@pytest.fixture(scope="module")
def model(tiny):
    """With this seed the best band is not layer 0, whose values do not depend on the context."""
    return tiny("plain", seed=3)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("follow-ups") / "run"
    invoke("bed", "accounts", "distance", "reason", "--items", 6, "--readout", "words", *on(model, out))
    return out


@pytest.fixture(scope="module")
def witness(model, folder):
    return Witness(model, folder)


def test_a_primed_reply_follows_its_own_quote_and_the_donor(witness):
    item = witness.items["main-000"]
    quoted = f'Keep this text in mind: "{item["reply"].strip()}"'
    primed = witness.encode(witness.render(quoted, "I will.", item["donor_question"]))
    for cell, visible in (("off_primed", witness.opening(item["edited_question"])), ("primed_fresh", primed)):
        row = witness.rows["main-000", cell, "fit_words", 0]
        witness.assert_choice(row, witness.cell(visible, primed, item["reply_ids"], witness.tail(row["prompt"])))
    surprisal = witness.rows["main-000", "off_primed", "surprisal", None]["surprisal"]
    assert surprisal == pytest.approx(-witness.score(witness.prefill(primed), item["reply_ids"]), abs=10 * NATS)


def test_the_vector_is_fitted_on_one_triad_and_tested_on_the_other(witness, folder):
    def pasts(name):
        return [witness.state({"item": name, "cell": cell}, ()) for cell in ("off_cached", "off_recomputed")]

    fitting, tested = ([f"main-00{index}" for index in half] for half in ((0, 1, 2), (3, 4, 5)))
    assert {item for item, cell, *_ in witness.rows if cell.startswith("band_")} == set(fitting)
    assert {item for item, cell, *_ in witness.rows if cell.startswith(("vector_", "random_"))} == set(tested)
    by_band = [sum(witness.rows[n, f"band_{band}", "fit_words", 0]["log_odds"] for n in fitting) for band in range(5)]
    layer = (0, 0, 1, 2, 2)[by_band.index(max(by_band))]
    shifts = [
        (stale.layers[layer][1] - fresh.layers[layer][1])[0, :, -len(witness.items[name]["reply_ids"]) :].mean(1)
        for name in fitting
        for stale, fresh in [pasts(name)]
    ]
    vector, stored = torch.stack(shifts).mean(0), json.loads((folder / "directions" / "words.json").read_text())
    assert stored["layers"] == [layer]
    assert vector.norm() > 0.01
    torch.testing.assert_close(torch.tensor(stored["values"][0]), vector, atol=1e-4, rtol=0)

    for past, sign, cell in zip(pasts(tested[0]), (-1, 1), ("vector_removed", "vector_added"), strict=True):
        layers = [[x.clone() for x in pair] for pair in past.layers]
        layers[layer][1][0, :, -len(witness.items[tested[0]]["reply_ids"]) :] += sign * vector[:, None]
        for probe in ("fit_words", "own_words", "edit_words"):
            row = witness.rows[tested[0], cell, probe, 0]
            witness.assert_choice(row, witness.extend(replace(past, layers=layers), witness.tail(row["prompt"])))
    cells = ("off_recomputed", "vector_added", "random_added")
    assert len({round(witness.rows[tested[0], cell, "fit_words", 0]["log_odds"], 3) for cell in cells}) == 3


def test_a_resumed_run_tests_the_vector_that_it_fitted(model, folder, tmp_path):
    run = shutil.copytree(folder, tmp_path / "run")
    command, vector = ["bed", "accounts", "--readout", "words", *on(model, run)], run / "directions/words.json"
    write_lines(run / "measurements.jsonl", [r for r in lines(run / "measurements.jsonl") if "random" not in r["cell"]])
    fitted = vector.read_bytes()
    assert as_json(*command, "--items", 12, "--dry-run", "--out", tmp_path / "new")["jobs"] == 4
    grown = as_json(*command, "--items", 12)
    assert "the vector was fitted when the run had 6 items" in grown["departures"]
    assert vector.read_bytes() == fitted
    key = ("main-003", "random_added", "fit_words", 0)
    assert measurements(run)[key]["log_odds"] == pytest.approx(measurements(folder)[key]["log_odds"], abs=NATS)
    vector.unlink()
    assert "words.json" in refusal(*command, "--items", 18)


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
