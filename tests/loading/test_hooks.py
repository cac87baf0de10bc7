"""A user's hook sees the passes that plain transformers would give it, whatever else a call holds."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsplice
from kvsplice import KvspliceError
from tests.cli import items, measurements
from tests.engine.bench import VISIBLE, close
from tests.oracle import Oracle, Past

QUESTIONS = ["Who wrote this?", "Who wrote the first word of the reply?", "What is the capital?"]
REPLY, PROBE, ANSWERS = "Yes.", "Is it?", ["Yes", "The first word", "The capital"]


def steer_last(part, inputs, hidden):
    hidden[:, -1] += torch.linspace(-2, 2, hidden.shape[-1])


def steer_by_place(part, inputs, hidden):
    """It would fail on a pass of one idle token, were that not hidden from it."""
    if hidden.shape[1] > 1:
        hidden[:, 1] *= 3


def replace_forward(layer):
    usual = layer.forward

    def forward(*args, **kwargs):
        steer_last(layer, args, hidden := usual(*args, **kwargs))
        return hidden

    layer.forward = forward


def loaded(folder):
    module = AutoModelForCausalLM.from_pretrained(folder)
    return module, kvsplice.load(module, tokenizer=AutoTokenizer.from_pretrained(folder)), Oracle(folder)


@pytest.mark.parametrize("options", [{}, {"num_key_value_heads": 1}], ids=str)
@pytest.mark.parametrize(
    "attach",
    [
        lambda layer: layer.register_forward_hook(steer_last),
        lambda layer: layer.register_forward_hook(steer_by_place),
        replace_forward,
    ],
)
def test_each_call_gives_what_plain_transformers_gives_for_that_state(tiny, attach, options):
    module, model, oracle = loaded(tiny("plain", **options))
    states = [model.conversation([question, REPLY]) for question in QUESTIONS]
    pasts = [oracle.prefill(oracle.opening(question) + oracle.encode(REPLY)) for question in QUESTIONS]
    unsteered = model.log_probs_all(states, PROBE, ANSWERS)
    for network in (module, oracle.model):
        attach(network.model.layers[0])

    probed = [oracle.extend(past, oracle.tail(PROBE)) for past in pasts]
    expected = [{text: oracle.score(past, oracle.encode(text)) for text in ANSWERS} for past in probed]
    assert model.log_probs_all(states, PROBE, ANSWERS) == list(map(close, expected))
    assert any(abs(own["Yes"] - plain["Yes"]) > VISIBLE for own, plain in zip(expected, unsteered, strict=True))
    texts = [oracle.tokenizer.decode(oracle.greedy(past, 5, [oracle.tokenizer.eos_token_id])) for past in probed]
    assert model.ask_all(states, PROBE, max_tokens=5) == texts
    (yes,), (no,) = map(oracle.encode, ("Yes", "No"))
    for answer, past in zip(model.choose_all(states, PROBE, readout="words"), pasts, strict=True):
        assert answer.log_odds == close(oracle.log_odds(oracle.extend(past, oracle.tail(answer.prompts[0])), yes, no))


def test_states_that_share_a_start_are_each_made_in_a_pass_of_their_own(tiny):
    module, model, oracle = loaded(tiny("plain"))
    for network in (module, oracle.model):
        network.model.layers[0].register_forward_hook(steer_last)
    pairs = [("Who is A?", "Who is B?", REPLY), ("Who is A?", "Who is B?", f"{REPLY} The first word.")]
    for state, (question, visible, reply) in zip(model.splice_all(pairs), pairs, strict=True):
        ids, start = oracle.opening(question) + oracle.encode(reply), len(oracle.opening(visible))
        source = oracle.prefill(ids)
        # The start that the edit leaves alone is encoded with the new question.
        past = oracle.append(oracle.prefill(oracle.opening(visible)), source, start, len(ids) - start)
        expected = oracle.score(oracle.extend(past, oracle.tail(PROBE)), oracle.encode("Yes"))
        assert state.log_probs(PROBE, ["Yes"])["Yes"] == close(expected)


def test_a_hook_is_shown_the_probe_and_then_single_tokens_and_nothing_else(tiny):
    module, model, oracle = loaded(tiny("plain"))
    states, seen = [model.conversation([question, REPLY]) for question in QUESTIONS[:2]], []
    module.get_input_embeddings().register_forward_hook(lambda part, inputs, output: seen.append(inputs[0].tolist()))
    kvsplice.load(module, tokenizer=oracle.tokenizer)
    assert seen == []
    model.ask_all(states, PROBE, max_tokens=3)
    assert [[len(row) for row in rows] for rows in seen] == [[len(oracle.tail(PROBE))], [1], [1]] * 2


def test_a_bed_under_a_hook_matches_the_oracle(tiny, tmp_path):
    module, model, oracle = loaded(tiny("plain"))
    for network in (module, oracle.model):
        network.model.layers[0].register_forward_hook(steer_last)
    kvsplice.run_bed("own", model, items=2, readout="words", out=tmp_path, progress=False)
    (yes,), (no,) = map(oracle.encode, ("Yes", "No"))
    for name, item in items(tmp_path).items():
        visible, source = oracle.opening(item["edited_question"]), oracle.opening(item["question"])
        assert tuple(item["reply_ids"]) == oracle.greedy(oracle.extend(Past(), source), 40, [oracle.tail("x")[0]])
        row = measurements(tmp_path)[name, "off_cached", "own_words", 0]
        past = oracle.cell(visible, source, item["reply_ids"], oracle.tail(row["prompt"]))
        assert row["log_odds"] == close(oracle.log_odds(past, yes, no))


def test_what_cannot_be_honoured_is_refused_by_name(tiny):
    module, model, _ = loaded(tiny("plain"))
    states = [model.conversation([question, REPLY]) for question in QUESTIONS[:2]]
    module.model.layers[0].register_forward_hook(steer_last)
    with pytest.raises(KvspliceError, match="model_inputs_all would put"):
        model.model_inputs_all(states, ["Is it?", "Is it the first word?"])


def test_a_hybrid_takes_a_hook_on_a_layer_and_not_inside_its_recurrence(tiny):
    folder = tiny("qwen3_5_text", real="")
    module = AutoModelForCausalLM.from_pretrained(folder)
    model = kvsplice.load(module, tokenizer=AutoTokenizer.from_pretrained(folder))
    module.model.layers[0].register_forward_hook(steer_last)
    state = model.conversation([QUESTIONS[0], REPLY])
    ids, length = torch.tensor([state.tokens(PROBE).id.tolist()]), len(state.tokens())
    cache = module(ids[:, :length], use_cache=True)
    cache_name = "cache" if "cache" in cache else "past_key_values"
    logits = module(ids[:, length:], **{cache_name: cache[cache_name]}).logits[0, -1]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert state.log_probs(PROBE, ["Yes"])["Yes"] == close(logits.log_softmax(-1)[tokenizer.encode("Yes")[0]].item())
    second = module(logits.argmax()[None, None], **{cache_name: cache[cache_name]}).logits[0, -1]
    assert state.ask(PROBE, max_tokens=2) == tokenizer.decode([logits.argmax(), second.argmax()])

    module.model.layers[0].linear_attn.out_proj.register_forward_hook(steer_last)
    with pytest.raises(KvspliceError, match=r"steer_last on model\.layers\.0\.linear_attn\.out_proj"):
        state.ask(PROBE)
