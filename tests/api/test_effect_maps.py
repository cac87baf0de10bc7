"""Effect maps against single splices and gradients in plain transformers, and as a sweep stores them."""

import io
import json
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsplice
from tests.cli import as_json, invoke, items, measurements, on, refusal
from tests.oracle import Oracle

OLD, NEW, REPLY, PROBE = "Who wrote the first?", "What is a capital", "The largest.", "Is it?"
AXES = ["layer", "head", "position", "kv"]


def spliced(oracle, old=OLD, new=NEW, reply=None):
    """The fresh and the stale cache, and where the reply starts."""
    reply = reply or oracle.encode(REPLY)
    visible = oracle.opening(new)
    stale = oracle.cell(visible, oracle.opening(old), reply)
    return oracle.prefill((*visible, *reply), stale.first_position), stale, len(visible)


def log_odds(oracle, past, answers, probe=PROBE):
    first, second = (oracle.score(oracle.extend(past, oracle.tail(probe)), oracle.encode(text)) for text in answers)
    return first - second


def effect(oracle, fresh, stale, start, part, answers, **share):
    place = (part["position"], 1) if "position" in part else (start, len(fresh.ids) - start)
    mixed = oracle.overwrite(
        fresh,
        place[0],
        stale,
        *place,
        layers=[part["layer"]] if "layer" in part else None,
        heads=[part["head"]] if "head" in part else None,
        keys=part.get("kv") != "values",
        values=part.get("kv") != "keys",
        **share,
    )
    return log_odds(oracle, mixed, answers) - log_odds(oracle, fresh, answers)


@pytest.mark.parametrize("by", [["layer", "position"], ["kv", "head"], ["position"], AXES, []])
def test_an_exact_maps_entries_match_the_oracle(tiny, by):
    oracle, answers = Oracle(tiny("plain")), ["Yes", "No, it is"]
    state = kvsplice.load(tiny("plain"), dtype="float32").splice(OLD, NEW, reply=REPLY)
    frame = state.effect_map(PROBE, answers, by=by)
    fresh, stale, start = spliced(oracle)
    assert list(frame) == [*by, "effect"]
    sizes = {
        "layer": len(fresh.layers),
        "head": fresh.layers[0][0].shape[1],
        "position": len(fresh.ids) - start,
        "kv": 2,
    }
    assert len(frame) == len(frame.drop_duplicates(by or None)) == torch.tensor([sizes[n] for n in by]).prod()
    assert frame.effect.abs().max() > 1e-3
    for part in frame.sample(min(12, len(frame)), random_state=0).to_dict("records"):
        assert part["effect"] == pytest.approx(effect(oracle, fresh, stale, start, part, answers), abs=1e-4)


@pytest.mark.parametrize(("family", "borrowed"), [("plain", False), ("plain", True), ("gemma2", False)])
def test_an_estimate_is_the_slope_of_the_oracles_splice(tiny, family, borrowed):
    oracle, answers = Oracle(tiny(family)), ["Yes", "No, it is"]
    network = AutoModelForCausalLM.from_pretrained(tiny(family), dtype="float32").train()
    loaded = kvsplice.load(network, tokenizer=AutoTokenizer.from_pretrained(tiny(family))) if borrowed else None
    state = (loaded or kvsplice.load(tiny(family), dtype="float32")).splice(OLD, NEW, reply=REPLY)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        frame = state.effect_map(PROBE, answers, by=["kv", "position", "layer"], method="gradient")
    fresh, stale, start = spliced(oracle)
    for part in frame.loc[frame.effect.abs().nlargest(4).index].to_dict("records"):
        up, down = (effect(oracle, fresh, stale, start, part, answers, share=step) for step in (0.05, -0.05))
        assert part["effect"] == pytest.approx((up - down) / 0.1, rel=0.03, abs=1e-4)

    exact = pd.Series(
        {row: effect(oracle, fresh, stale, start, frame.loc[row], answers) for row in frame.attrs["exact"]}
    )
    assert (len(exact), frame.attrs["exact"]) == (16, pytest.approx(exact.to_dict(), abs=1e-4))
    error = ((frame.effect[exact.index] - exact) ** 2).sum() ** 0.5 / (exact**2).sum() ** 0.5
    assert frame.attrs["relative_error"] == pytest.approx(error, rel=0.02, abs=2e-3)
    assert any("Use the exact method" in str(warning.message) for warning in warned) == (error > 0.5)
    assert network.training
    assert all(weight.grad is None for weight in network.parameters())


def test_a_served_request_and_a_hybrid_are_mapped_whole(tiny):
    for family in ("plain", "qwen3_5"):
        model = kvsplice.load(tiny(family), dtype="float32")
        served = model.conversation([OLD, REPLY]).serve([NEW, REPLY, PROBE], "keep-replies")
        stale, fresh = model.log_probs_all([served, served.recomputed()], None, ["Yes", "No"])
        whole = served.effect_map(None, ["Yes", "No"], by=[]).effect.item()
        assert whole == pytest.approx(stale["Yes"] - stale["No"] - fresh["Yes"] + fresh["No"], abs=1e-4)
    with pytest.raises(kvsplice.KvspliceError, match="without recurrent layers"):
        served.effect_map(None, ["Yes", "No"], method="gradient")


def test_it_is_kept_to_what_is_named_and_is_drawn(tiny):
    state = kvsplice.load(tiny("plain"), dtype="float32").splice(OLD, NEW, reply=REPLY)
    whole, last = state.effect_map(PROBE, ["Yes", "No"]), state.tokens().index[-1]
    part = state.effect_map(PROBE, ["Yes", "No"], by="position", layers=1, positions=[-1])
    assert part.effect.item() == pytest.approx(
        whole.query(f"layer == 1 and position == {last}").effect.item(), abs=1e-5
    )
    axes = kvsplice.plot_effect_map(whole)
    assert axes.images[0].get_array()[1, -1] == whole.query(f"layer == 1 and position == {last}").effect.item()
    assert axes.get_xticklabels()[-1].get_text() == f"'.' {last}"
    bars = kvsplice.plot_effect_map(whole.query("layer == 1")).patches
    assert [bar.get_height() for bar in bars] == whole.query("layer == 1").effect.tolist()
    for call, complaint in {
        lambda: kvsplice.plot_effect_map(state.effect_map(PROBE, ["Yes", "No"], by=AXES[1:])): "one or two axes",
        lambda: state.effect_map(PROBE, ["Yes"]): "two different answers",
        lambda: state.effect_map(PROBE, ["Yes", "No"], by=["token"]): "not by token",
        lambda: state.effect_map(PROBE, ["Yes", "No"], method="fast"): "exact or gradient",
        lambda: state.recomputed().effect_map(PROBE, ["Yes", "No"]): "nothing to map",
    }.items():
        with pytest.raises(kvsplice.KvspliceError, match=complaint):
            call()


def test_a_sweep_stores_each_items_map_and_resumes_and_merges(tiny, tmp_path):
    oracle, folder = Oracle(tiny("plain")), tmp_path / "run"
    words = ["sweep", "--map", "position", "--readout", "words"]
    invoke(*words, "--items", 2, *on(tiny("plain"), folder))
    (result,) = as_json(*words, "--items", 4, *on(tiny("plain"), folder))["maps"]
    frame = kvsplice.load_maps(folder)
    assert result["n"] == frame.item.nunique() == 4
    assert result["parts"][3]["effect"]["value"] == pytest.approx(frame.query("position == 3").effect.mean())

    item, prompt = items(folder)["main-001"], next(iter(measurements(folder).values()))["prompt"]
    fresh, stale, start = spliced(oracle, item["question"], item["edited_question"], tuple(item["reply_ids"]))
    mixed = replace(oracle.overwrite(fresh, start + 3, stale, start + 3, 1))
    expected = log_odds(oracle, mixed, ["Yes", "No"], prompt) - log_odds(oracle, fresh, ["Yes", "No"], prompt)
    assert frame.query("item == 'main-001' and position == 3").effect.item() == pytest.approx(expected, abs=1e-4)

    for shard in range(2):
        invoke(*words, "--items", 4, "--shard", f"{shard}/2", *on(tiny("plain"), tmp_path / f"s{shard}"))
    invoke("merge", tmp_path / "s0", tmp_path / "s1", "--out", tmp_path / "merged")
    exported = pd.read_csv(io.StringIO(invoke("export", tmp_path / "merged", "--maps").stdout))
    assert exported.effect.tolist() == pytest.approx(frame.effect.tolist(), abs=1e-4)

    words = ["sweep", "--map", "layer,position", "--method", "gradient", "--items", 2, "--readout", "words"]
    assert "miss the exact effects by" in " ".join(invoke(*words, *on(tiny("plain"), folder)).stdout.split())
    invoke("report", folder, "--out", tmp_path / "report.html", "--figures")
    assert len([*tmp_path.glob("**/sweep-fit_words-effects-*.png")]) == 2
    (folder / "maps.jsonl").write_text("".join((folder / "maps.jsonl").read_text().splitlines(keepends=True)[1:]))
    assert "3 of 4" in as_json("verdict", folder)["sweep:fit_words"]["part"]
    assert "not by token" in refusal("sweep", "--map", "token", *on(tiny("plain"), folder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"axes": {"kv": ["keys", "values"], "position": [0, 1]}}, "in that order"),
        ({"axes": {"position": [0.0, 1.0], "kv": ["keys", "values"]}}, "position must hold whole numbers"),
        ({"axes": {"position": [0, 1], "kv": ["k", "v"]}}, "kv must hold keys or values"),
        ({"tokens": ["It"]}, "one of the tokens"),
        ({"effects": [1, 2, 3]}, "one effect for each combination"),
    ],
)
def test_a_stored_map_that_no_longer_fits_its_axes_is_refused(change, cause, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "results/granite-3.3-2b", tmp_path / "run")
    row = json.loads((folder / "maps.jsonl").read_text().splitlines()[0]) | {
        "map": "position and kv (exact)",
        "axes": {"position": [0, 1], "kv": ["keys", "values"]},
        "effects": [1, 2, 3, 4],
        "exact": {},
        "tokens": ["It", " is"],
    }
    (folder / "maps.jsonl").write_text(json.dumps(row) + "\n")
    assert kvsplice.load_maps(folder).query("position == 1 and kv == 'keys'").effect.item() == 3

    (folder / "maps.jsonl").write_text(json.dumps(row | change) + "\n")
    with pytest.raises(kvsplice.KvspliceError, match=f"line 1, is damaged.*{cause}"):
        kvsplice.load_maps(folder)
