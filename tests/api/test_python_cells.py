"""Beds whose cells are functions, sampled probes, and `analyse`."""

import re
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from kvsplice.beds.core.wordings import COH, FIT, WHICH_Q
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsplice
from examples import reply_tokens
from tests.cli import as_json, invoke, items, lines, measurements, refusal, write_lines
from tests.oracle import Oracle

ROLES = {
    "own_full": ("question", "question"),
    "off_cached": ("question", "edited_question"),
    "off_donor": ("donor_question", "edited_question"),
    "off_recomputed": ("edited_question", "edited_question"),
    "rev_mis": ("edited_question", "question"),
    "off_paraphrase": ("paraphrase", "edited_question"),
}
PLAN = {
    "bed": "mine",
    "hypothesis": "A stale cache moves the answer.",
    "primary_contrast": "D",
    "min_items": 2,
    "min_mass": 0.0,
    "settings": {"items": 6, "pool": "any"},
    "probes": {"fit": {"text": FIT.text}},
    "contrasts": {"D": {"probe": "fit", "cell": "off_cached", "minus": "off_recomputed"}},
    "rules": [{"verdict": "MEASURED", "when": "n(D) > 0", "meaning": "It was."}],
}


def splice(source, visible, model, item):
    return model.splice(item[source], item[visible], reply=item.reply)


CELLS = {name: partial(splice, *roles) for name, roles in ROLES.items()}
TWO = {name: CELLS[name] for name in ("off_cached", "off_recomputed")}
run = partial(kvsplice.run_bed, progress=False)


@pytest.fixture(scope="module")
def model(tiny):
    return kvsplice.load(tiny("plain"), dtype="float32")


def test_fit_written_with_python_cells_gives_the_built_in_beds_rows(model, tmp_path):
    plan = PLAN | {
        "cells": {"off_paraphrase": {"visible": "edited", "cache": "paraphrase"}},
        "probes": {
            "fit": {"text": FIT.text},
            "coh": {"text": COH.text},
            "which_q": {"kind": "text", "text": WHICH_Q.text},
        },
        "contrasts": {"D": {"probe": "fit", "cell": "off_cached", "minus": "off_donor", "measure": "probability"}},
    }
    rows = [
        {
            "question": f"Who is {n}?",
            "paraphrase": f"Who the {n}?",
            "edited_question": f"What is {n + 6}?",
            "donor_question": f"Is it {9 * n}?",
        }
        for n in range(6)
    ]
    pool = write_lines(tmp_path / "pool.jsonl", rows)
    ours = run(plan, model, cells=CELLS, pool=pool, out=tmp_path / "ours")
    theirs = run("fit", model, pool=pool, out=tmp_path / "fit")
    frames = [kvsplice.load_run(tmp_path / name) for name in ("ours", "fit")]
    columns = ["item", "cell", "probe", "order", "prompt", "log_odds", "mass", "text", "token_ids", "truncated"]
    pd.testing.assert_frame_equal(*(frame[[c for c in columns if c in frame]] for frame in frames), atol=1e-4)
    assert frames[0].cell.nunique() == 6
    for bound in ("value", "lo", "triad_hi"):
        found, built_in = (result["readouts"]["letters"]["contrasts"]["D"][bound] for result in (ours, theirs))
        assert found == pytest.approx(built_in, abs=1e-5)
    assert (ours["verdict"], ours["exploratory"]) == ("MEASURED", False)


def test_it_resumes_and_merges_and_its_folder_opens_without_the_code(model, tmp_path):
    whole = run(PLAN, model, cells=TWO, out=tmp_path / "whole")
    run(PLAN, model, cells=TWO, items=2, out=tmp_path / "grown")
    early = measurements(tmp_path / "grown")
    assert not run(PLAN, model, cells=TWO, out=tmp_path / "grown")["exploratory"]
    assert early.items() < measurements(tmp_path / "grown").items()
    for shard in range(2):
        assert run(PLAN, model, cells=TWO, shard=f"{shard}/2", out=tmp_path / f"s{shard}")["shard"] == f"{shard}/2"
    invoke("merge", tmp_path / "s0", tmp_path / "s1", "--out", tmp_path / "merged")
    for folder in ("grown", "merged"):
        stored = as_json("verdict", tmp_path / folder)["mine"]
        values = (result["readouts"]["letters"]["contrasts"]["D"]["value"] for result in (stored, whole))
        assert next(values) == pytest.approx(next(values), abs=1e-4)
    invoke("prereg", "verify", tmp_path / "merged")
    shown, item = as_json("show", tmp_path / "merged", "--cell", "off_cached"), items(tmp_path / "merged")["main-000"]
    assert [token["id"] for token in shown["tokens"] if token["stale"]] == item["reply_ids"]
    invoke("report", tmp_path / "merged", "--out", tmp_path / "report.html", "--figures")
    assert "assistant, with stale K/V" in (tmp_path / "report.html").read_text()
    assert "off_cached" in invoke("export", tmp_path / "merged").stdout


def test_another_plan_reuses_the_rows_of_the_same_functions(model, tmp_path):
    run(PLAN, model, cells=TWO, out=tmp_path)
    rows = measurements(tmp_path)
    later = run(PLAN | {"bed": "later"}, model, cells=TWO, out=tmp_path)
    assert measurements(tmp_path) == rows
    assert later["departures"] == ["the entry was added after its primary measurements were made"]


def with_dose(share):
    return TWO | {"off_cached": lambda model, item: CELLS["off_cached"](model, item).mix(share)}


def test_a_changed_function_never_adds_to_its_old_rows(model, tmp_path):
    first = run(PLAN, model, cells=with_dose(1.0), out=tmp_path)
    old = measurements(tmp_path)
    run(PLAN, model, cells=with_dose(1.0), out=tmp_path)
    assert measurements(tmp_path) == old
    second = run(PLAN, model, cells=with_dose(0.0), out=tmp_path)
    assert len(measurements(tmp_path)) == len(old) * 3 // 2
    values = [result["readouts"]["letters"]["contrasts"]["D"]["value"] for result in (first, second)]
    assert abs(values[0]) > 1e-4 > abs(values[1])
    assert second["departures"] == [
        "the entry has changed since this run recorded it",
        "the cell off_cached was measured before with other code, or other values that it names",
    ]


def test_nor_does_one_whose_file_or_column_has_changed(model, tmp_path):
    def from_a_file(model, item):
        return model.splice((tmp_path / "source.txt").read_text(), item.edited_question, reply=item.reply)

    cells = TWO | {"off_cached": from_a_file}
    (tmp_path / "source.txt").write_text("Who wrote the first word?")
    run(PLAN, model, cells=cells, items=2, out=tmp_path / "run")
    (tmp_path / "source.txt").write_text("1 2 3")
    with pytest.raises(kvsplice.KvspliceError, match="what a cell reads has changed"):
        run(PLAN, model, cells=cells, out=tmp_path / "run")

    cells, values = TWO | {"off_cached": lambda model, item: CELLS["off_cached"](model, item).mix(float(item.dose))}, []
    for dose in (1, 0):
        pool = [{"question": f"Who is {n}?", "edited_question": f"What is {n + 5}?", "dose": dose} for n in range(3)]
        result = run(PLAN, model, cells=cells, pool=write_lines(tmp_path / "pool.jsonl", pool), out=tmp_path / "doses")
        values.append(result["readouts"]["letters"]["contrasts"]["D"]["value"])
    assert abs(values[0]) > 1e-4 > abs(values[1])
    twice = write_lines(tmp_path / "pool.jsonl", [*pool, pool[0] | {"dose": 2}])
    with pytest.raises(kvsplice.KvspliceError, match="line 4: this row asks what an earlier one does"):
        run(PLAN, model, cells=cells, pool=twice, out=tmp_path / "twice")


def test_a_hook_in_a_cell_matches_the_same_hook_in_plain_transformers(tiny, tmp_path):
    network = AutoModelForCausalLM.from_pretrained(tiny("plain"), dtype="float32")
    model, oracle = (
        kvsplice.load(network, tokenizer=AutoTokenizer.from_pretrained(tiny("plain"))),
        Oracle(tiny("plain")),
    )
    concept = torch.randn(network.config.hidden_size, generator=torch.Generator().manual_seed(0))

    def inject(module, inputs, output):
        return output + concept

    def injected(model, item):
        with network.model.layers[0].register_forward_hook(inject):
            return model.conversation([item.question, item.reply])

    def forgetful(model, item):
        network.model.layers[0].register_forward_hook(inject)
        return model.conversation([item.question, item.reply])

    plan = PLAN | {"probes": {"fit": {"kind": "answers", "text": "Is it?", "options": ["Yes", "No"]}}}
    run(plan, model, cells=TWO | {"off_cached": injected}, items=2, out=tmp_path / "run")
    item = items(tmp_path / "run")["main-001"]
    with oracle.model.model.layers[0].register_forward_hook(inject):
        past = oracle.prefill(oracle.opening(item["question"]) + tuple(item["reply_ids"]))
    yes, no = (oracle.score(oracle.extend(past, oracle.tail("Is it?")), oracle.encode(text)) for text in ("Yes", "No"))
    found = kvsplice.load_run(tmp_path / "run").query("item == 'main-001' and cell == 'off_cached'").log_odds.item()
    assert found == pytest.approx(yes - no, abs=1e-4)
    with (
        network.lm_head.register_forward_hook(lambda *_: None),
        pytest.raises(kvsplice.KvspliceError, match="left a hook"),
    ):
        run(plan, model, cells=TWO | {"off_cached": forgetful}, items=2, out=tmp_path / "other")
    run(plan, model, cells=TWO | {"off_cached": injected}, items=2, out=tmp_path / "again")
    assert measurements(tmp_path / "again") == measurements(tmp_path / "run")

    def at(site):
        def hooked(model, item):
            with site.register_forward_hook(lambda module, inputs, output: 2 * output):
                return model.conversation([item.question, item.reply])

        return hooked

    for layer in range(2):
        cells = TWO | {"off_cached": at(network.model.layers[layer].mlp.act_fn)}
        run(plan, model, cells=cells, items=2, shard=f"{layer}/2", out=tmp_path / f"s{layer}")
    assert "have other code" in refusal("merge", tmp_path / "s0", tmp_path / "s1", "--out", tmp_path / "merged")


SAMPLED = PLAN | {
    "probes": {"say": {"kind": "text", "text": "Say it.", "max_tokens": 12, "temperature": 1, "seeds": 4}},
    "contrasts": {"D": {"probe": "say", "cell": "off_cached", "mentions": "the"}},
}


def test_sampled_texts_are_averaged_within_each_item_and_repeat(model, tmp_path):
    fewer = SAMPLED | {"probes": {"say": SAMPLED["probes"]["say"] | {"seeds": 2}}}
    run(fewer, model, cells=TWO, items=3, out=tmp_path / "grown")
    results = [run(SAMPLED, model, cells=TWO, out=tmp_path / name) for name in ("grown", "whole")]
    grown, whole = (kvsplice.load_run(tmp_path / name) for name in ("grown", "whole"))
    assert grown.text.tolist() == whole.text.tolist()
    assert whole.text.nunique() == len(whole) == 6 * 2 * 4
    texts = whole.query("cell == 'off_cached'").text
    rate = texts.map(lambda text: bool(re.search(r"(?i)(?<![^\W_])the(?![^\W_]|[+#])", text))).mean()
    contrast = results[1]["readouts"]["text"]["contrasts"]["D"]
    assert (contrast["n"], contrast["count"], contrast["value"]) == (6, None, pytest.approx(rate))
    assert 0 < rate < 1
    assert kvsplice.analyse(whole, SAMPLED)["contrasts"]["D"]["lo"] == contrast["lo"]
    invoke("report", tmp_path / "whole", "--out", tmp_path / "report.html", "--figures")
    invoke("verdict", tmp_path / "whole", "--verbose")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"cells": TWO | {"off_cached": lambda model, item: None}}, "gave a NoneType"),
        ({"cells": TWO | {"off_cached": lambda model, item: item.concept}}, "on main-000, raised .* has no 'concept'"),
        ({"cells": {"off_cached": CELLS["off_cached"]}}, "'off_recomputed' is not one of off_cached"),
        ({"cells": dict.fromkeys(TWO, CELLS["off_cached"])}, "have the same code and values"),
        ({"cells": [splice]}, "a dictionary"),
        ({"system": "Be brief."}, "without the item's system prompt"),
        ({"bed": "fit"}, "has its own cells"),
        ({"bed": PLAN | {"hypothesis": None}}, "holds only texts"),
        ({"bed": PLAN | {"cells": {"off_cached": {"visible": "original"}}}}, "does not show the original question"),
        ({"bed": PLAN | {"cells": {"off_cached": {"span": "question"}}}}, "only visible and cache"),
        ({"bed": PLAN | {"probes": {"fit": {"text": "Is it {visible}?"}}}}, "needs the visible question"),
        ({"bed": PLAN | {"probes": {"fit": {"text": "Say it.", "kind": "text"}}}}, "needs the visible question"),
        ({"bed": PLAN | {"probes": {"fit": {"text": "Say it.", "kind": "text", "seeds": 2}}}}, "need a temperature"),
    ],
)
def test_a_mistake_is_named_and_measures_nothing(model, tmp_path, changes, complaint):
    with pytest.raises(kvsplice.KvspliceError, match=complaint):
        run(**{"bed": PLAN, "model": model, "cells": TWO, "items": 2, "out": tmp_path} | changes)
    assert not (tmp_path / "measurements.jsonl").exists() or not lines(tmp_path / "measurements.jsonl")


@pytest.mark.parametrize("readout", ["letters", "words"])
def test_analyse_gives_a_beds_own_result_from_its_rows(model, tmp_path, readout):
    plan = tmp_path / "plan.toml"
    invoke("prereg", "new", plan)
    result = run(plan, model, items=30, readout="both", out=tmp_path / "run")["readouts"][readout]
    frame = kvsplice.load_run(tmp_path / "run").sample(frac=1, random_state=0)
    analysed = kvsplice.analyse(frame, plan, readout=readout)
    for key in ("verdict", "contrasts", "gates", "rules", "cells", "n"):
        assert analysed[key] == result[key]


def own_frame():
    noise = torch.randn(40, 2, generator=torch.Generator().manual_seed(0)).tolist()
    cells = ("off_cached", "off_recomputed")
    rows = [(item, cell, "fit", noise[item][n] - n, item // 4) for item in range(40) for n, cell in enumerate(cells)]
    return pd.DataFrame(rows, columns=["item", "cell", "probe", "log_odds", "cluster"])


def test_analyse_needs_only_four_columns_and_the_contrasts():
    frame, bare = own_frame(), {key: value for key, value in PLAN.items() if key != "probes"}
    gaps = frame.pivot_table("log_odds", ["cluster", "item"], "cell").eval("off_cached - off_recomputed")
    by_cluster = gaps.groupby("cluster").mean()
    for plan in (bare, PLAN):
        result = kvsplice.analyse(frame, plan)
        contrast = result["contrasts"]["D"]
        assert (contrast["n"], contrast["clusters"], contrast["value"]) == (40, 10, pytest.approx(gaps.mean()))
        assert contrast["triad_hi"] == pytest.approx(gaps.mean() + 2.262157 * by_cluster.sem())
        assert (result["verdict"], result["exploratory"], result["gates"]) == ("MEASURED", True, [])
    fewer = kvsplice.analyse(frame.drop(columns="cluster")[1:], bare)
    assert (fewer["contrasts"]["D"]["n"], fewer["contrasts"]["D"]["clusters"]) == (39, 39)
    assert "1 of 40 items lack some cell" in " ".join(fewer["notes"])


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda frame: frame.drop(columns="probe"), "no column probe"),
        (lambda frame: pd.concat([frame, frame[:1]]), "more than one row: item 0, cell off_cached"),
        (lambda frame: frame.assign(log_odds=frame.log_odds.where(frame.index != 3)), "not a finite number in item 1"),
        (lambda frame: frame.assign(log_odds="high"), "not a finite number"),
        (lambda frame: frame.replace("off_cached", "stale"), "no row of the probe fit in the cell off_cached"),
        (lambda frame: frame.assign(cluster=frame.index), "in two clusters"),
        (lambda frame: frame.assign(order=frame.item % 2), "lacks some of the 2 orders"),
        (lambda frame: frame.assign(order="AB"), "order must be a whole number"),
        (lambda frame: frame.assign(mass=3.0), "A mass is a probability"),
        (lambda frame: frame.set_index(["item", "cell"]), "reset_index"),
        (lambda frame: frame.rename(columns={"log_odds": "logit_diff"}), "called log_odds, or text"),
        (lambda frame: frame.groupby(["item", "cell", "probe"]).agg(["mean"]).reset_index(), "several levels"),
        (lambda frame: frame.to_dict(), "takes a pandas DataFrame"),
    ],
)
def test_analyse_names_what_is_wrong_with_a_frame(spoil, complaint):
    with pytest.raises(kvsplice.KvspliceError, match=complaint):
        kvsplice.analyse(spoil(own_frame()), PLAN)


def test_analyse_never_takes_a_missing_text_or_answer_for_a_no():
    plan = {key: value for key, value in PLAN.items() if key != "probes"}
    plan["contrasts"] = {"D": {"probe": "say", "cell": "a", "mentions": "{original_answer}"}}
    rows = [(item, "a", "say", f"It is {item % 3}.", item % 3) for item in range(30)]
    frame = pd.DataFrame(rows, columns=["item", "cell", "probe", "text", "answer"])
    for given, items_left in ((frame, 30), (frame.assign(answer=frame.answer.where(frame.item < 20)), 20)):
        contrast = kvsplice.analyse(given, plan)["contrasts"]["D"]
        assert (contrast["count"], contrast["n"]) == (items_left, items_left)
    with pytest.raises(kvsplice.KvspliceError, match="no text in item 20"):
        kvsplice.analyse(frame.assign(text=frame.text.where(frame.item < 20)), plan)
    plan["contrasts"]["D"]["minus"] = "b"
    with pytest.raises(kvsplice.KvspliceError, match="two values of answer"):
        kvsplice.analyse(pd.concat([frame, frame.assign(cell="b", answer=7)]), plan)


def test_the_example_of_the_replys_tokens_chooses_what_its_plan_says():
    tokens = ["Mr", " J", ".", " Fox", " is", " in", " Oz", ".", " He", " hid", ",", " ok"]
    item = SimpleNamespace(question="Where is Mr Fox?", edited_question="Who is in charge?")
    choices = (reply_tokens.joints, reply_tokens.neighbours, reply_tokens.question_words, reply_tokens.first_sentence)
    assert [sorted(choose(tokens, item)) for choose in choices] == [[2, 4, 7, 10], [1, 3, 6, 9], [0, 3], [*range(8)]]
