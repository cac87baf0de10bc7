"""The model that is measured is the one in the files, or there is a refusal that names the cause."""

import json
import shutil

import pytest
import torch
from kvsplice.interventions.backends import devices
from kvsplice.interventions.backends.local import local_limits
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import GIB
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.models.fingerprint import sampled_fingerprint
from kvsplice.interventions.models.source import Source
from transformers import AutoModelForCausalLM

from tests.loading.models import altered, engine_reading, handle_of, plain_reading, update_json


def in_fp8(stored, scale_name="weight_scale", scale_shape=()):
    quantised = dict(stored)
    for name in (name for name in stored if name.endswith("_proj.weight")):
        scale = stored[name].abs().max() / 448
        quantised[name] = (stored[name] / scale).to(torch.float8_e4m3fn)
        quantised[name.removesuffix("weight") + scale_name] = scale.reshape(scale_shape)
    return quantised


def test_a_quantisation_that_transformers_lacks_is_refused_from_the_config(tiny, tmp_path):
    folder = altered(tiny("plain"), tmp_path / "fp8", in_fp8, quantization_config={"quant_method": "modelopt"})
    with pytest.raises(KvspliceError, match="quantised by modelopt"):
        open_checkpoint(str(folder))


def test_scales_that_the_config_does_not_declare_are_not_dropped(tiny, tmp_path):
    with pytest.raises(KvspliceError, match=r"21 weights that transformers would leave out, such as \S+weight_scale"):
        engine_reading(handle_of(altered(tiny("plain"), tmp_path / "fp8", in_fp8)))


def test_a_quantisation_that_transformers_has_gives_the_true_model(tiny, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    folder = altered(
        tiny("plain"), tmp_path / "fp8", lambda w: in_fp8(w, "weight_scale_inv", (1, 1)), quantization_config=settings
    )
    expected = AutoModelForCausalLM.from_pretrained(tiny("plain"))
    weights, stored = expected.state_dict(), in_fp8(expected.state_dict())
    rounded = {name: stored[name].float() * stored.get(f"{name}_scale", 1) for name in weights}
    expected.load_state_dict(rounded)
    handle = handle_of(folder)
    assert engine_reading(handle) == pytest.approx(plain_reading(expected), abs=1e-3)
    assert handle.checks().passed


@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.q_proj.bias", "model.layers.2.self_attn.q_norm.weight", "lm_head.bias"]
)
def test_an_unused_weight_inside_the_computation_is_refused(tiny, tmp_path, name):
    folder = altered(tiny("plain"), tmp_path / "extra", lambda stored: stored | {name: torch.ones(32)})
    with pytest.raises(KvspliceError, match=name):
        engine_reading(handle_of(folder))


@pytest.mark.parametrize("name", ["v_head.summary.weight", "model.layers.3.draft.weight"])
def test_an_unused_weight_outside_the_computation_is_shown(tiny, tmp_path, transformers_log, name):
    folder = altered(tiny("plain"), tmp_path / "extra", lambda stored: stored | {name: torch.ones(32)})
    assert engine_reading(handle_of(folder)) == pytest.approx(engine_reading(handle_of(tiny("plain"))), abs=1e-4)
    assert name in transformers_log.text


def test_a_stored_causal_mask_is_no_weight(tiny, tmp_path):
    masks = {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4), "transformer.h.0.attn.masked_bias": torch.ones(())}
    folder = altered(tiny("gpt2"), tmp_path / "old", lambda stored: stored | masks)
    assert engine_reading(handle_of(folder)) == pytest.approx(engine_reading(handle_of(tiny("gpt2"))), abs=1e-4)


def test_a_quantised_model_is_sized_from_its_files(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("plain"), tmp_path / "awq", ignore=shutil.ignore_patterns("*.safetensors"))
    shape = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40, "vocab_size": 151936}
    heads = {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    update_json(folder / "config.json", **shape, **heads, quantization_config={"quant_method": "awq", "bits": 4})
    shards = {"a": "one.safetensors", "b": "one.safetensors", "c": "two.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in ("one", "two", "consolidated"):
        with (folder / f"{name}.safetensors").open("wb") as sparse:
            sparse.truncate(5 * GIB)
    checkpoint = open_checkpoint(str(folder))
    assert checkpoint.architecture.parameters * 2 > 27 * GIB
    assert checkpoint.weight_bytes("bfloat16") == 10 * GIB
    monkeypatch.setattr(devices, "free_bytes", lambda device: 22 * GIB)
    assert local_limits(checkpoint, "bfloat16", "cuda").memory == 9 * GIB


@pytest.mark.parametrize("named", ["file", "folder"])
def test_gguf_is_named(tmp_path, named):
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    with pytest.raises(KvspliceError, match="GGUF format"):
        open_checkpoint(str(file if named == "file" else tmp_path))


def test_a_plain_folder_keeps_the_revision_that_stored_runs_hold(tmp_path):
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "README.md"):
        (tmp_path / name).write_text(name * 2000)
    assert Source(str(tmp_path), None).revision(sampled_fingerprint) == "files:efc7f2a13b229368"
