"""Models that cannot be spliced correctly are refused, from their config where that is enough."""

import shutil

import pytest
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.checkpoint import open_checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoConfig


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("mamba", {}, "no attention layers"),
        ("rwkv", {}, "no attention layers"),
        ("recurrent_gemma", {}, "cannot be spliced"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {}, "no tokenizer files"),
    ],
)
def test_a_config_alone_is_enough_to_refuse(tmp_path, model_type, settings, reason):
    AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    with pytest.raises(KvspliceError, match=reason):
        open_checkpoint(str(tmp_path))


def test_missing_weights_are_not_filled_in_at_random(tiny, tmp_path):
    folder = shutil.copytree(tiny("plain"), tmp_path / "incomplete")
    weights = load_file(tiny("plain") / "model.safetensors")
    del weights["model.layers.1.self_attn.k_proj.weight"]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(KvspliceError, match="lacks 1 of its weights"):
        LocalBackend.load(open_checkpoint(str(folder)), "float32", "cpu")


def test_a_folders_revision_follows_its_weights(tiny, tmp_path):
    copy = shutil.copytree(tiny("plain"), tmp_path / "copy")
    first, same, other = (open_checkpoint(str(path)).revision for path in (tiny("plain"), copy, tiny("plain", seed=1)))
    assert first == same != other
