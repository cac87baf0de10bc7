"""A passed proof and passed checks are used again, but only for the same model under the same code."""

import json
import shutil

import pytest
from kvsplice.interventions.execution import interpreter
from kvsplice.interventions.models.checkpoint import open_checkpoint
from kvsplice.interventions.models.proof import trial
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsplice
from kvsplice.runner import handle, remembered
from tests.cli import invoke, on
from tests.tiny import DEVICE


@pytest.fixture
def tested(monkeypatch):
    """What has been run, in order. Each load stands for a new process."""
    log = []

    def noting(name, work):
        return lambda *given, **options: log.append(name) or work(*given, **options)

    monkeypatch.setattr(remembered, "admit", noting("proof", remembered.admit))
    monkeypatch.setattr(handle, "measure_splice", noting("checks", handle.measure_splice))
    return log


def load(folder, **options):
    return kvsplice.load(folder, **{"dtype": "float32", "device": DEVICE, **options})


def test_a_second_run_copies_both_into_its_manifest(tiny, tested, tmp_path):
    for name in "ab":
        invoke("bed", "own", "--items", 2, "--readout", "words", *on(tiny("plain"), tmp_path / name))
    first, second = (json.loads((tmp_path / name / "manifest.json").read_text()) for name in "ab")
    assert tested == ["proof", "checks"]
    assert first["checks"][0]["passed"]
    assert first["proof"]["gaps"]
    assert (second["checks"], second["proof"]) == (first["checks"], first["proof"])


@pytest.mark.parametrize("family", ["plain", "gemma2", "qwen3_5_text"])
def test_a_remembered_architecture_is_the_proved_one(tiny, tested, family):
    proved = open_checkpoint(str(tiny(family))).architecture
    for _ in range(2):
        assert open_checkpoint(str(tiny(family)), None, remembered.admit_once).architecture == proved
    assert tested == ["proof"]


def test_another_dtype_template_or_weight_is_checked_again(tiny, tested, tmp_path):
    folder = shutil.copytree(tiny("plain"), tmp_path / "model")
    load(folder)
    load(folder, dtype="bfloat16")
    template = folder / "chat_template.jinja"
    template.write_text("Hello." + template.read_text())
    load(folder)
    module = AutoModelForCausalLM.from_pretrained(tiny("plain"))
    module.model.layers[0].mlp.up_proj.weight.data *= 2
    module.save_pretrained(folder)
    load(folder)
    load(folder)
    assert tested.count("checks") == 4


@pytest.mark.parametrize("part", ["engine_digest", "source_digest", "_installed"])
def test_other_code_is_proved_and_checked_again(tiny, tested, monkeypatch, part):
    load(tiny("plain"))
    monkeypatch.setattr(remembered, part, lambda *_: "changed")
    load(tiny("plain"))
    assert tested == ["proof", "checks"] * 2


def test_check_runs_both_anew_and_a_failure_is_not_forgotten(tiny, tested, monkeypatch):
    words = ["check", "--model", tiny("plain"), "--dtype", "float32", "--device", DEVICE]
    load(tiny("plain"))
    invoke(*words)
    assert tested == ["proof", "checks"] * 2

    measure = handle.measure_splice
    monkeypatch.setattr(handle, "measure_splice", lambda *given: {**measure(*given), "noise_floor": 1.0})
    invoke(*words, code=1)
    with pytest.raises(kvsplice.KvspliceError, match="A splice check fails"):
        load(tiny("plain"))


def test_a_proof_that_fails_anew_is_not_relied_on_afterwards(tiny, monkeypatch):
    monkeypatch.setattr(trial, "PROVED", {})
    load(tiny("plain"))
    monkeypatch.setattr(interpreter, "overwrite", lambda *_: None)
    assert "cannot be spliced" in invoke("check", "--model", tiny("plain"), code=1).stderr
    with pytest.raises(kvsplice.KvspliceError, match="cannot be spliced"):
        load(tiny("plain"))


def test_a_model_that_the_user_hands_over_is_always_tested(tiny, tested, monkeypatch):
    monkeypatch.setattr(trial, "PROVED", {})
    module, tokenizer = (kind.from_pretrained(tiny("plain")) for kind in (AutoModelForCausalLM, AutoTokenizer))
    for _ in range(2):
        kvsplice.load(module, tokenizer=tokenizer)
    assert tested == ["checks"] * 2
    monkeypatch.setattr(interpreter, "overwrite", lambda *_: None)
    with pytest.raises(kvsplice.KvspliceError, match="cannot be spliced"):
        kvsplice.load(module, tokenizer=tokenizer)


@pytest.mark.parametrize("damage", [b"", b"{}", b"\xff\xfe", b'{"measured": {"noise_floor": 0}'])
def test_a_damaged_entry_is_tested_again(tiny, tested, passed_folder, damage):
    load(tiny("plain"))
    for path in passed_folder.glob("*.json"):
        path.write_bytes(damage)
    load(tiny("plain"))
    load(tiny("plain"))
    assert tested == ["proof", "checks"] * 2


def test_a_cache_that_cannot_be_written_stops_nothing(tiny, tested, passed_folder):
    passed_folder.write_text("a file in the folder's place")
    for _ in range(2):
        load(tiny("plain"))
    assert tested == ["proof", "checks"] * 2
