"""`kvsplice.load` on a model that the user already has."""

import copy
import json

import nnsight
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import kvsplice
from kvsplice import KvspliceError
from kvsplice.runner.handle import BorrowedHandle
from tests.loading.models import engine_reading, plain_reading
from tests.oracle import Oracle


@pytest.fixture
def module(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny("plain"), attention_dropout=0.5, attn_implementation="eager")


@pytest.fixture
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny("plain"))


def log_odds(model):
    return model.splice("Who wrote this?", "What is the capital?", reply="Yes.").choose("Is it?").log_odds


@pytest.fixture(scope="module")
def by_name(tiny):
    return log_odds(kvsplice.load(tiny("plain"), dtype="float32", device="cpu"))


def everything_about(module, tokenizer):
    return {
        "modules": [
            (part.training, sorted(vars(part)), list(part._forward_hooks), list(part._forward_pre_hooks))
            for part in module.modules()
        ],
        "weights": [(weight.requires_grad, weight.tolist()) for weight in module.parameters()],
        "config": copy.deepcopy(vars(module.config)),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "torch": (
            torch.get_float32_matmul_precision(),
            torch.backends.cuda.matmul.allow_tf32,
            torch.backends.cudnn.allow_tf32,
            torch.backends.cuda.cudnn_sdp_enabled(),
            torch.is_grad_enabled(),
            torch.get_rng_state().tolist(),
        ),
        "logging": (logging.get_verbosity(), logging.is_progress_bar_enabled()),
    }


def test_a_model_in_training_is_measured_and_left_as_it_was(module, tokenizer, by_name, request):
    module.train().model.layers[1].eval().requires_grad_(False)
    module.lm_head.register_forward_hook(lambda *_: None)
    tokenizer.backend_tokenizer.enable_truncation(3)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    before = everything_about(module, tokenizer)
    assert log_odds(kvsplice.load(module, tokenizer=tokenizer)) == pytest.approx(by_name, abs=1e-5)
    assert everything_about(module, tokenizer) == before
    module(torch.tensor([[5, 6]])).logits.sum().backward()
    assert module.lm_head.weight.grad.abs().sum() > 0


def test_it_is_handed_back_after_a_failure_too(module, tokenizer):
    handle = BorrowedHandle(module.train(), tokenizer, "as-generated")
    module.lm_head.register_forward_hook(lambda *_: 1 / 0)
    before = everything_about(module, tokenizer)
    with pytest.raises(ZeroDivisionError):
        engine_reading(handle)
    assert everything_about(module, tokenizer) == before


def test_soft_capping_gets_eager_attention_whatever_the_model_has(tiny, tokenizer):
    eager, fused = (
        AutoModelForCausalLM.from_pretrained(tiny("gemma2"), attn_implementation=name)
        for name in ("eager", "flex_attention")
    )
    reading = engine_reading(BorrowedHandle(fused, tokenizer, "as-generated"))
    assert reading == pytest.approx(plain_reading(eager), abs=1e-4)
    assert fused.config._attn_implementation == "flex_attention"


def test_an_nnsight_model_brings_its_tokenizer_and_still_traces(tiny, tokenizer, by_name):
    theirs = nnsight.TransformersModel(str(tiny("plain")), task="text-generation", tokenizer=tokenizer)
    assert log_odds(kvsplice.load(theirs)) == pytest.approx(by_name, abs=1e-5)
    with theirs.trace("Yes"):
        logits = nnsight.save(theirs.lm_head.output)
    assert logits.isfinite().all()
    with theirs.edit(inplace=True):
        theirs.lm_head.output[:] = 0
    with pytest.raises(KvspliceError, match="has edits"):
        kvsplice.load(theirs)


def test_a_peft_model_is_measured_with_its_adapter(module, tokenizer):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(module, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
    handle = BorrowedHandle(adapted, tokenizer, "as-generated")
    assert engine_reading(handle) == pytest.approx(plain_reading(adapted), abs=1e-4)
    identity = handle.identity("float32")
    with adapted.disable_adapter():
        assert handle.identity("float32") != identity
    assert handle.identity("float32") == identity


def test_a_run_folder_tells_a_changed_model_apart(tiny, module, tokenizer, tmp_path):
    def run(model):
        return kvsplice.run_bed("fit", model, items=1, out=tmp_path, progress=False)

    model = kvsplice.load(module, tokenizer=tokenizer)
    run(model)
    run(kvsplice.load(copy.deepcopy(module).train(), tokenizer=tokenizer))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert len(manifest["invocations"]) == 1
    assert max(manifest["proof"]["gaps"].values()) < 1e-3
    hook = module.model.layers[0].register_forward_hook(lambda part, inputs, output: 2 * output)
    with pytest.raises(KvspliceError, match="holds another run: its revision"):
        run(model)
    hook.remove()
    run(model)
    module.model.layers[1].mlp.down_proj.weight.data[3, 5] += 1e-3
    with pytest.raises(KvspliceError, match="holds another run: its revision"):
        run(model)


def test_mistakes_are_named(tiny, module, tokenizer):
    for model, options, cause in [
        (module, {}, "needs its tokenizer"),
        (module, {"tokenizer": "gpt2"}, "tokenizer is a str"),
        (module, {"tokenizer": tokenizer, "dtype": "float16"}, "used as it is"),
        (module.model, {"tokenizer": tokenizer}, "with its head"),
        (42, {}, "of type int"),
        (copy.deepcopy(module).to("meta"), {"tokenizer": tokenizer}, "not in memory"),
        (tiny("plain"), {"tokenizer": tokenizer}, "brings its own"),
    ]:
        with pytest.raises(KvspliceError, match=cause):
            kvsplice.load(model, **options)


def steer(module):
    return module.model.layers[0].register_forward_hook(lambda part, inputs, output: output + 0.3 * output.roll(1, -1))


def test_a_state_holds_the_cache_of_the_model_as_it_was(tiny, module, tokenizer):
    oracle, model = Oracle(tiny("plain")), kvsplice.load(module, tokenizer=tokenizer)
    questions, reply = ("Who wrote this?", "Who is this?"), "Yes."
    source, visible = map(oracle.opening, questions)
    (yes,) = oracle.encode("Yes")

    def expected(past):
        return pytest.approx(oracle.log_probs(oracle.extend(past, oracle.tail("Is it?")))[yes].item(), abs=1e-3)

    def found(state):
        return state.log_probs("Is it?", ["Yes"])["Yes"]

    plain = model.splice(*questions, reply=reply)
    with steer(module), steer(oracle.model):
        steered, past = model.splice(*questions, reply=reply), oracle.cell(visible, source, oracle.encode(reply))
        halfway, keys = steered.mix(0.5), steered.kv(2)[2][0]
        halfway_keys = halfway.kv(2)[2][0]
    unsteered = oracle.cell(visible, source, oracle.encode(reply))
    assert found(steered) == expected(past)
    assert found(plain) == expected(unsteered) != found(steered)
    assert found(steered.mix(0).mix(1)) == found(steered.steer({1: torch.zeros(2, 8)})) == expected(past)
    assert found(steered.recomputed()) == expected(oracle.cell(visible, visible, oracle.encode(reply)))
    with steer(module), steer(oracle.model):
        assert found(plain) == expected(unsteered)
    module.model.layers[0].mlp.down_proj.weight.data *= 2
    assert torch.equal(steered.kv(2)[2][0], keys)
    assert torch.equal(halfway.kv(2)[2][0], halfway_keys)
