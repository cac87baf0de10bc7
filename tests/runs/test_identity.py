"""A run folder holds one model: any changed byte makes another, and a weaker identity is proved by measuring."""

import json
import os
import random
import shutil

import pytest
from kvsplice.interventions.models import fingerprint
from kvsplice.interventions.models.fingerprint import file_hash, sampled_fingerprint
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsplice
from tests.audit.conversations import case, chat
from tests.cli import as_json, invoke, items, measurements, on, refusal, write_lines

BED = ["bed", "vr", "own", "--readout", "words", "--items"]


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("plain"), tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def zero_a_projection(model):
    weights = load_file(model / "model.safetensors")
    weights = {name: weight * (name != "model.layers.1.self_attn.v_proj.weight") for name, weight in weights.items()}
    save_file(weights, model / "model.safetensors", {"format": "pt"})


def as_released(folder, model):
    """A released folder's fingerprint misses some changes. Here it is made to miss whichever `model` has had."""
    edit_json(folder / "manifest.json", revision=sampled_fingerprint(model))


def test_any_byte_of_a_file_that_decides_an_answer_makes_another_model(tmp_path):
    draw, folder = random.Random(0), tmp_path / "model"
    names = ["model-1.safetensors", "adapter_model.bin", "generation_config.json", "tokenizer_config.json"]
    names += ["special_tokens_map.json", "tokenizer.model", "merges.txt", "vocab.json", "shards/other.weights"]
    (folder / "shards").mkdir(parents=True)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": names[-1]}}))
    for name in names:
        (folder / name).write_bytes(draw.randbytes(9_000_000 if name == names[0] else 100))
    seen = {fingerprint.fingerprint(folder)}
    for name in [*names, *names[:1] * 20]:
        with (folder / name).open("r+b") as file:
            file.seek(place := draw.randrange(os.fstat(file.fileno()).st_size))
            byte = file.read(1)[0]
            file.seek(place)
            file.write(bytes([byte ^ 1]))
        now = fingerprint.fingerprint(folder)
        assert now not in seen, name
        seen.add(now)
    for name in ("README.md", "optimizer.pt", "training_args.bin", "eval_results.json"):
        (folder / name).write_text("of no consequence")
    assert fingerprint.fingerprint(folder.rename(tmp_path / "moved")) == now


def test_a_hash_is_remembered_but_not_past_a_change_that_hides_its_time(tmp_path, monkeypatch, passed_folder):
    path, entries = tmp_path / "weights", passed_folder.with_name("file-hashes")
    path.write_bytes(b"one")
    first = file_hash(path)
    assert not entries.exists(), "a file this new could change again within one tick of the clock"
    monkeypatch.setattr(fingerprint, "SETTLED_SECONDS", -1)
    assert file_hash(path) == first
    (entry,) = entries.iterdir()
    entry.write_text("0" * 64)
    assert file_hash(path) == "0" * 64
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_bytes(b"two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file_hash(path) not in (first, "0" * 64)


@pytest.mark.parametrize(
    "change",
    [
        zero_a_projection,
        lambda model: edit_json(model / "generation_config.json", eos_token_id=[5]),
        lambda model: edit_json(model / "tokenizer_config.json", bos_token="<|endoftext|>"),
    ],
)
def test_a_changed_checkpoint_is_refused(model, tmp_path, change):
    invoke(*BED, 1, *on(model, tmp_path / "run"))
    change(model)
    assert "holds another run: its revision" in refusal(*BED, 2, *on(model, tmp_path / "run"))


def test_a_released_folder_resumes_only_on_the_model_that_wrote_it(model, tmp_path):
    folder = tmp_path / "run"
    invoke(*BED, 2, *on(model, folder))
    revision, rows = json.loads((folder / "manifest.json").read_text())["revision"], measurements(folder)

    other_weights, other_stops = (shutil.copytree(model, tmp_path / name) for name in ("weights", "stops"))
    zero_a_projection(other_weights)
    edit_json(other_stops / "generation_config.json", eos_token_id=items(folder)["main-000"]["reply_ids"][3])
    for other in (other_weights, other_stops):
        as_released(folder, other)
        for count in (2, 3):
            assert "holds another model's rows" in refusal(*BED, count, *on(other, folder))
    assert measurements(folder) == rows

    as_released(folder, model)
    invoke("show", folder)
    assert as_json(*BED, 3, *on(model, folder))["vr"]["n"] == 3
    assert json.loads((folder / "manifest.json").read_text())["revision"] == revision


def test_a_released_audit_gives_no_gate_for_a_changed_model(model, tmp_path):
    cases = [case(chat(f"Who is {n}?", "A."), chat(f"Where is {n}?", "A.", "Which?"), id=f"c{n}") for n in range(2)]
    command = ["audit", write_lines(tmp_path / "cases.jsonl", cases), "--policy", "keep-downstream", "--max-tokens", 2]
    invoke(*command, *on(model, folder := tmp_path / "run"))
    as_released(folder, model)
    assert "can repeat none of its rows" in refusal(*BED, 1, *on(model, folder))
    invoke(*command, *on(model, folder))
    zero_a_projection(model)
    as_released(folder, model)
    assert "holds another model's rows" in refusal(*command, *on(model, folder))


def test_a_loaded_model_is_known_by_its_stop_tokens_and_by_what_its_hooks_do(model, tmp_path):
    module, tokenizer = (kind.from_pretrained(model) for kind in (AutoModelForCausalLM, AutoTokenizer))

    def run(items):
        loaded = kvsplice.load(module, tokenizer=tokenizer)
        return kvsplice.run_bed("own", loaded, items=items, readout="words", out=tmp_path / "run", progress=False)

    def steering(strength):
        return module.model.layers[1].register_forward_hook(lambda part, inputs, output: output + strength)

    with steering(0.5):
        run(1)
        assert run(1)["n"] == 1
    with steering(0.6), pytest.raises(kvsplice.KvspliceError, match="holds another model's rows"):
        run(2)
    module.generation_config.eos_token_id = 5
    with steering(0.5), pytest.raises(kvsplice.KvspliceError, match="its revision"):
        run(2)


def test_a_folder_names_its_own_model_by_default(model, tmp_path):
    invoke(*BED, 1, *on(model, tmp_path / "run"))
    assert as_json(*BED, 2, "--out", tmp_path / "run")["vr"]["model"] == str(model)
