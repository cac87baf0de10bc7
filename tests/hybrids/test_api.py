"""The Python API on hybrids."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsplice
from kvsplice import KvspliceError
from tests.engine.bench import DONOR, PROBE, QUESTION, REPLY, VISIBLE, close, gap, slow
from tests.hybrids.oracle import Uncached, Unrewinding

ANSWERS = ["Yes", "No"]


@pytest.fixture(scope="module", params=["qwen3_5_text", slow("falcon_h1"), slow("nemotron_h"), slow("lfm2")])
def folder(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module")
def model(folder):
    return kvsplice.load(folder, dtype="float32")


@pytest.fixture(scope="module")
def oracle(folder):
    return Uncached(folder)


def scores(state):
    return list(state.log_probs(PROBE, ANSWERS).values())


def by_hand(oracle, question):
    opening, source, reply = oracle.opening(question), oracle.opening(QUESTION), oracle.encode(REPLY)
    return oracle.after(opening + reply + oracle.tail(PROBE), [oracle.reply_after(source, reply, len(opening))])[-1]


def of_answers(oracle, log_probs):
    return [log_probs[oracle.encode(answer)[0]].item() for answer in ANSWERS]


def test_an_edit_and_its_undoing(model, oracle):
    stale = model.conversation([QUESTION, REPLY]).edit(0, DONOR)
    assert scores(stale) == close(of_answers(oracle, by_hand(oracle, DONOR)))
    fresh = scores(model.conversation([DONOR, REPLY]))
    assert [scores(stale.mix(0)), scores(stale.refresh())] == [close(fresh)] * 2
    for half in (stale.mix(0, recurrent=False), stale.mix(0, keys=False, values=False)):
        assert min(gap(scores(half), fresh), gap(scores(half), scores(stale))) > VISIBLE / 10
    assert scores(stale.mix(0, recurrent=False).mix(0, keys=False, values=False)) == close(fresh)


def test_a_padded_batch_for_the_users_own_pass(model, oracle):
    questions = [DONOR, "Who?"]
    inputs = model.model_inputs_all([model.splice(QUESTION, visible, reply=REPLY) for visible in questions], PROBE)
    with torch.no_grad():
        log_probs = oracle.model(**inputs).logits[:, -1].log_softmax(-1)
    expected = torch.stack([by_hand(oracle, question) for question in questions])
    torch.testing.assert_close(log_probs, expected, atol=1e-3, rtol=0)


def test_only_layers_with_attention_have_keys_and_heads(model):
    stale, architecture = model.splice(QUESTION, DONOR, reply=REPLY), model._handle.checkpoint.architecture
    assert tuple(stale.kv()) == tuple(stale.attention(PROBE).index.unique("layer")) == architecture.kv_layers
    first = architecture.kv_layers[0]
    assert gap(scores(stale.steer({first: stale.kv(first)[first][1]})), scores(stale)) > VISIBLE
    meaningless = (
        lambda: stale.kv(0),
        lambda: stale.steer({0: torch.ones(2, 8)}),
        lambda: stale.mix(0, layers=0, keys=False),
    )
    for call in meaningless if first else ():
        with pytest.raises(KvspliceError, match="Layer 0 is recurrent"):
            call()


def test_a_borrowed_model_keeps_what_a_hook_wrote(folder, oracle):
    module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = kvsplice.load(module, tokenizer=AutoTokenizer.from_pretrained(folder))
    plain = model.splice(QUESTION, DONOR, reply=REPLY)
    with module.get_input_embeddings().register_forward_hook(lambda *given: given[2] + 0.1):
        hooked = model.splice(QUESTION, DONOR, reply=REPLY)
    assert scores(plain) == close(of_answers(oracle, by_hand(oracle, DONOR)))
    assert gap(scores(hooked), scores(plain)) > VISIBLE


@pytest.mark.parametrize("is_borrowed", [False, True])
@pytest.mark.parametrize("request_turns", [[DONOR, REPLY, PROBE], [QUESTION]], ids=["an edit", "a rollback"])
def test_a_recurrent_state_that_was_not_rewound_lasts_until_it_is_made_fresh(tiny, is_borrowed, request_turns):
    folder = tiny("qwen3_5_text", real="")
    oracle = Uncached(folder)
    own = AutoModelForCausalLM.from_pretrained(folder) if is_borrowed else folder
    model = kvsplice.load(own, **{"tokenizer": oracle.tokenizer} if is_borrowed else {"dtype": "float32"})
    server = Unrewinding(oracle.model)
    server.read(oracle.encode(oracle.render(QUESTION, REPLY).removesuffix("<|im_start|>assistant\n")))
    ids = oracle.encode(oracle.render(*request_turns))
    stale, fresh = of_answers(oracle, server.read(ids)), of_answers(oracle, oracle.after(ids)[-1])
    assert gap(stale, fresh) > VISIBLE

    served = model.conversation([QUESTION, REPLY]).serve(request_turns, "keep-recurrent")
    unchanged = served.steer(served.kv(turn=0), scale=0, turn=0)
    states = [served, unchanged, served.mix(1), served.mix(0), served.refresh(positions=served.tokens().kv != "fresh")]
    found = [list(scores.values()) for scores in model.log_probs_all(states, None, ANSWERS)]
    assert found == [close(stale)] * 3 + [close(fresh)] * 2
    with torch.no_grad():
        own_pass = oracle.model(**served.model_inputs()).logits[0, -1].log_softmax(-1)
    assert of_answers(oracle, own_pass) == close(stale)
