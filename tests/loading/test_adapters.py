"""LoRA adapters, against peft's own model."""

import shutil

import pytest
import torch
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.checkpoint import open_checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.loading.models import altered, engine_reading, handle_of, plain_reading, update_json

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """An adapter's folder, and what peft reads with it."""
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("plain")), settings).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"), save_embedding_layers=False)
    return folder, plain_reading(model)


@pytest.fixture(params=["alone", "with its base"])
def folder(request, tiny, trained, tmp_path):
    copy = shutil.copytree(trained[0], tmp_path / "model")
    if request.param == "with its base":
        shutil.copytree(tiny("plain"), copy, dirs_exist_ok=True)
        update_json(copy / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    return copy


def test_the_adapted_model_is_measured(tiny, trained, folder):
    assert engine_reading(handle_of(folder)) == pytest.approx(trained[1], abs=1e-4)
    assert engine_reading(handle_of(tiny("plain"))) != pytest.approx(trained[1], abs=0.05)


def test_without_peft_the_adapter_is_named(folder, monkeypatch):
    monkeypatch.setattr("kvsplice.interventions.models.checkpoint.find_spec", lambda name: None)
    with pytest.raises(KvspliceError, match=r"holds an adapter, which needs peft.*pip install peft"):
        open_checkpoint(str(folder))


def test_the_revision_follows_the_adapter_its_settings_and_its_base(tiny, trained, tmp_path):
    folder, base = shutil.copytree(trained[0], tmp_path / "adapter"), shutil.copytree(tiny("plain"), tmp_path / "base")
    update_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    doubled = {name: 2 * weight for name, weight in load_file(trained[0] / "adapter_model.safetensors").items()}
    revisions = [open_checkpoint(str(base)).revision]
    for change in (
        lambda: None,
        lambda: update_json(folder / "adapter_config.json", lora_alpha=99),
        lambda: save_file(doubled, folder / "adapter_model.safetensors"),
        lambda: shutil.copy(tiny("plain", seed=1) / "model.safetensors", base),
    ):
        change()
        revisions.append(open_checkpoint(str(folder)).revision)
    assert len(set(revisions)) == 5


def test_an_adapter_that_is_only_partly_used_is_refused(folder):
    update_json(folder / "adapter_config.json", target_modules=["k_proj"])
    with pytest.raises(KvspliceError, match=r"adapter of .* leave out, such as \S+v_proj"):
        engine_reading(handle_of(folder))


def test_an_adapter_does_not_hide_what_its_base_lacks(tiny, trained, tmp_path):
    folder = altered(tiny("plain"), tmp_path / "model", lambda w: {k: w[k] for k in w if k != "model.norm.weight"})
    shutil.copytree(trained[0], folder, dirs_exist_ok=True)
    with pytest.raises(KvspliceError, match="lacks 1 of its weights"):
        engine_reading(handle_of(folder))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "of type PREFIX_TUNING"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/folder"}, "needs the base model /no/such/folder"),
    ],
)
def test_adapters_that_cannot_run_say_why(trained, tmp_path, settings, cause):
    folder = shutil.copytree(trained[0], tmp_path / "adapter")
    update_json(folder / "adapter_config.json", **settings)
    with pytest.raises(KvspliceError, match=cause):
        open_checkpoint(str(folder))
