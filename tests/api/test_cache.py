"""Reading, mixing and steering the cache from Python, against plain transformers."""

import pickle
from dataclasses import replace
from functools import cache

import nnsight
import pytest
import torch
from transformers import DynamicCache

import kvsplice
from tests.cli import as_json, items, measurements, on
from tests.oracle import Oracle

QUESTION, EDITED, LONGER, REPLY, PROBE = "Who is A?", "Who is B?", "What is the capital of B?", "The first one.", "Why?"
ANSWERS = ["Yes", "No capital"]
NATS = 1e-3


class Twins:
    """One model under kvsplice and under the oracle."""

    def __init__(self, folder):
        self.folder, self.model, self.oracle = folder, kvsplice.load(folder, dtype="float32"), Oracle(folder)
        self.reply = self.oracle.encode(REPLY)

    def pasts(self, visible):
        """The fresh and the stale cache, up to the end of the reply."""
        opening = self.oracle.opening(visible)
        return (self.oracle.cell(opening, source, self.reply) for source in (opening, self.oracle.opening(QUESTION)))

    def expected(self, past):
        probed = self.oracle.extend(past, self.oracle.tail(PROBE))
        return pytest.approx({a: self.oracle.score(probed, self.oracle.encode(a)) for a in ANSWERS}, abs=NATS)

    def changed(self, past, change):
        """`past`, after `change(layer, 0 for keys or 1 for values, the reply's part)` has edited it in place."""
        layers = tuple(tuple(x.clone() for x in pair) for pair in past.layers)
        for layer, pair in enumerate(layers):
            for tensor, x in enumerate(pair):
                change(layer, tensor, x[0, :, -len(self.reply) :])
        return replace(past, layers=layers)


@pytest.fixture(scope="module")
def twins(tiny):
    return cache(lambda family="plain": Twins(tiny(family)))


@pytest.mark.parametrize(("family", "visible"), [("plain", EDITED), ("plain", LONGER), ("gemma2", LONGER)])
def test_kv_and_mixing(twins, family, visible):
    both = twins(family)
    stale, (fresh_past, stale_past) = both.model.splice(QUESTION, visible, reply=REPLY), both.pasts(visible)
    for layer, pair in stale.kv(layers=[0, 2]).items():
        for ours, theirs in zip(pair, stale_past.layers[layer], strict=True):
            torch.testing.assert_close(ours, theirs[0, :, -len(both.reply) :], atol=1e-3, rtol=0)

    def towards(other, share, wanted):
        def change(layer, tensor, x):
            heads = wanted(layer, tensor)
            x[heads] += share * (other.layers[layer][tensor][0, heads, -len(both.reply) :] - x[heads])

        return change

    cases = [
        (stale.mix(0), fresh_past),
        (stale.recomputed().mix(1), stale_past),
        (stale.mix(0.3), both.changed(fresh_past, towards(stale_past, 0.3, lambda layer, tensor: [0, 1]))),
        (
            stale.mix(0.25, layers=[1, 2], heads=1, keys=False),
            both.changed(stale_past, towards(fresh_past, 0.75, lambda layer, tensor: [1] * (layer > 0) * tensor)),
        ),
    ]
    found = both.model.log_probs_all([state for state, _ in cases], PROBE, ANSWERS)
    assert found == [both.expected(past) for _, past in cases]
    assert len({tuple(round(score, 2) for score in scores.values()) for scores in found}) == len(cases)


def test_steering_changes_only_its_own_state(twins):
    both, generator = twins(), torch.Generator().manual_seed(0)
    stale, (fresh_past, stale_past) = both.model.splice(QUESTION, EDITED, reply=REPLY), both.pasts(EDITED)
    values, keys = torch.randn(2, 8, generator=generator), torch.randn(2, len(both.reply), 8, generator=generator)
    additions = {(1, 1): 2 * values[:, None], (2, 0): 2 * keys}
    steered = stale.steer({1: values, 2: (keys, None)}, 2)
    steered_past = both.changed(stale_past, lambda *at: at[2].add_(additions.get(at[:2], 0)))
    only_values = both.changed(stale_past, lambda *at: at[2].add_(additions[1, 1] if at[:2] == (1, 1) else 0))

    # In one job with the states that share its source pass, and with that pass's own conversation.
    source = both.model.splice(QUESTION, QUESTION, reply=REPLY)
    states = [
        steered,
        stale,
        source,
        stale.recomputed(),
        steered.steer({2: (keys, None)}, -2),
        steered.mix(1, layers=2),
    ]
    pasts = [steered_past, stale_past, next(both.pasts(QUESTION)), fresh_past, only_values, only_values]
    assert both.model.log_probs_all(states, PROBE, ANSWERS) == [both.expected(past) for past in pasts]
    assert steered.log_probs(PROBE, ANSWERS) != both.expected(stale_past)
    written = both.oracle.greedy(both.oracle.extend(steered_past, both.oracle.tail(PROBE)), 4)
    assert both.model.ask_all([stale, steered], PROBE, max_tokens=4)[1] == both.oracle.tokenizer.decode(written)
    torch.testing.assert_close(steered.kv(1)[1][1] - stale.kv(1)[1][1], additions[1, 1].expand_as(keys))


@pytest.mark.parametrize("family", ["plain", "gemma2", "gpt_oss"])
def test_attention_is_the_models_own(twins, family):
    both = twins(family)
    stale, oracle = both.model.splice(QUESTION, LONGER, reply=REPLY), Oracle(both.folder)
    tokens = stale.tokens(PROBE)
    texts = tokens.groupby("part").text.sum()
    assert (texts.question, texts.reply, texts.probe[: len(PROBE)]) == (LONGER, REPLY, PROBE)
    assert list(tokens.kv == "stale") == list(tokens.part == "reply")

    oracle.model.set_attn_implementation("eager")
    weights = []
    for layer in oracle.model.model.layers:
        layer.self_attn.register_forward_hook(lambda module, inputs, output: weights.append(output[1][0]))
    oracle.extend(list(both.pasts(LONGER))[1], oracle.tail(PROBE))
    rows = torch.stack(weights)[:, :, -(tokens.part == "probe").sum() :]
    found = stale.attention(PROBE)
    for part in ("question", "reply", "probe"):
        expected = rows[..., list(tokens.index[tokens.part == part])].sum(-1).mean(-1)
        assert list(found[part]) == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    assert len(stale.attention(PROBE, by_token=True)) == len(found) * rows.shape[2]


def test_the_users_own_trace_reads_the_same_cache(twins):
    both = twins()
    stale = both.model.splice(QUESTION, LONGER, reply=REPLY)
    traced = nnsight.TransformersModel(str(both.folder), task="text-generation", dispatch=True)
    with traced.trace(**stale.model_inputs(PROBE)):
        logits = traced.lm_head.output.save()
    (yes,) = both.oracle.encode("Yes")
    assert logits[0, -1].log_softmax(-1)[yes].item() == pytest.approx(stale.log_probs(PROBE, ["Yes"])["Yes"], abs=NATS)


def test_inputs_serve_one_pass_and_decoding_on_from_it(twins):
    both = twins()
    inputs = both.model.splice(QUESTION, LONGER, reply=REPLY).model_inputs(PROBE)
    cache = both.oracle.model(**inputs).past_key_values
    assert type(pickle.loads(pickle.dumps(cache))) is DynamicCache
    with pytest.raises(kvsplice.KvspliceError, match="have been used"):
        both.oracle.model(**inputs)
    length = cache.get_seq_length()
    both.oracle.model(input_ids=torch.tensor([[5]]), past_key_values=cache)
    assert cache.get_seq_length() == length + 1


def test_inputs_name_the_cache_as_the_model_does(twins, monkeypatch):
    both = twins()
    model_class, forward = type(both.oracle.model), type(both.oracle.model).forward

    def renamed(self, *args, cache=None, **options):
        output = forward(self, *args, past_key_values=cache, **options)
        return {"logits": output.logits, "cache": output.past_key_values}

    monkeypatch.setattr(model_class, "forward", renamed)
    stale = kvsplice.load(both.folder, dtype="float32", device="cpu").splice(QUESTION, LONGER, reply=REPLY)
    assert {"cache", "past_key_values"} & stale.model_inputs(PROBE).keys() == {"cache"}


@pytest.mark.parametrize("readout", ["letters", "words"])
def test_an_answer_carries_the_prompts_that_were_scored(twins, readout):
    both = twins()
    stale = both.model.splice(QUESTION, LONGER, reply=REPLY)
    answer, orders = stale.choose(PROBE, readout=readout), ["AB", "BA"] if readout == "letters" else [("Yes", "No")]
    gaps = []
    for prompt, options in zip(answer.prompts, orders, strict=True):
        logits = both.oracle.model(**stale.model_inputs(prompt)).logits[0, -1]
        first, second = (both.oracle.encode(option)[0] for option in options)
        gaps.append((logits[first] - logits[second]).item())
    assert answer.log_odds == pytest.approx(sum(gaps) / len(gaps), abs=NATS)


def test_turns_round_the_exchange(twins):
    both, turns = twins(), ["Who is this?", "The assistant."]
    stale = both.model.splice(QUESTION, LONGER, reply=REPLY, system="Answer.", before=turns, after=turns[::-1])
    oracle, system = both.oracle, "<|im_start|>system\nAnswer.<|im_end|>\n"
    visible, source = (oracle.encode(system + oracle.render(*turns, text)) for text in (LONGER, QUESTION))
    tail = oracle.encode(oracle.render("x", "SENTINEL", *turns[::-1], PROBE).partition("SENTINEL")[2])
    expected = oracle.score(oracle.cell(visible, source, both.reply, tail), oracle.encode("Yes"))
    assert stale.log_probs(PROBE, ["Yes"]) == {"Yes": pytest.approx(expected, abs=NATS)}
    assert stale.tokens(PROBE).groupby("part").text.sum().question == LONGER


@pytest.mark.parametrize("family", ["plain", "gemma2", "gpt_oss"])
def test_dose_and_reader_sweeps(twins, tmp_path, family):
    both = twins(family)
    oracle, options = both.oracle, ["--items", 1, "--readout", "words", *on(both.folder, tmp_path)]
    as_json("sweep", "--over", "dose", "--over", "readers", "--steps", 2, *options)
    rows = {cell: row for (_, cell, _, _), row in measurements(tmp_path).items()}
    found = {cell: row["log_odds"] for cell, row in rows.items()}
    assert abs(found["off_cached"] - found["off_recomputed"]) > 10 * NATS
    for name, same in {"dose 0": "off_recomputed", "dose 1": "off_cached", "read by all heads": "off_cached"}.items():
        assert found[f"stale_into_fresh: {name}"] == pytest.approx(found[same], abs=NATS)
    assert found["stale_into_fresh: dose 0.5"] == pytest.approx(found["fresh_into_stale: dose 0.5"], abs=NATS)

    (item,) = items(tmp_path).values()
    visible, reply = oracle.opening(item["edited_question"]), item["reply_ids"]
    fresh, stale = (oracle.cell(visible, oracle.opening(item[role]), reply) for role in ("edited_question", "question"))
    turn = oracle.tail(rows["off_cached"]["prompt"])
    for way, (base, other) in {"stale_into_fresh": (fresh, stale), "fresh_into_stale": (stale, fresh)}.items():
        changed = oracle.overwrite(base, len(visible), other, len(visible), len(reply), layers=[1])
        past = oracle.read_by_one_head(base, changed, turn, layer=1, head=2)
        expected = oracle.log_odds(past, *oracle.encode("Yes"), *oracle.encode("No"))
        assert found[f"{way}: layers 1, read by head 2"] == pytest.approx(expected, abs=NATS)
    assert len({round(found[f"stale_into_fresh: layers 1, read by head {head}"], 4) for head in range(4)}) == 4


def test_mistakes_are_named(twins):
    both = twins()
    stale, other = (twin.model.splice(QUESTION, EDITED, reply=REPLY) for twin in (both, twins("gemma2")))
    for mistake, cause in [
        (lambda: stale.mix(1.5), "from 0 to 1"),
        (lambda: stale.mix(0.5, layers=[3]), "Layer 3 is out of range"),
        (lambda: stale.mix(0.5, heads="0"), "whole numbers"),
        (lambda: stale.kv(layers=-1), "Layer -1 is out of range"),
        (lambda: stale.steer({1: torch.zeros(8, 2)}), r"shape \[2, 8\]"),
        (lambda: stale.steer({1: torch.full((2, 8), torch.nan)}), "finite"),
        (lambda: stale.steer(torch.zeros(2, 8)), "dictionary"),
        (lambda: stale.log_probs(PROBE, "Yes"), "list of texts"),
        (lambda: both.model.ask_all([stale, other], PROBE), "this model's"),
        (lambda: both.model.choose_all([stale], [PROBE, PROBE]), "1 states, but 2 probes"),
        (lambda: both.model.splice(QUESTION, EDITED, before=["Hello."]), "whole exchanges"),
    ]:
        with pytest.raises(kvsplice.KvspliceError, match=cause):
            mistake()


def test_tensors_past_a_backends_limit_are_refused(twins, monkeypatch):
    model = twins().model
    stale, engine = model.splice(QUESTION, EDITED, reply=REPLY), model._handle.engine
    one_layer = sum(x.nbytes for x in stale.kv(0)[0])
    monkeypatch.setattr(engine, "limits", replace(engine.limits, returned=one_layer))
    assert list(stale.kv(1)) == [1]
    with pytest.raises(kvsplice.KvspliceError, match="fewer layers"):
        stale.kv([1, 2])
