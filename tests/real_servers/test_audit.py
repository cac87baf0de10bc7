"""`audit --server --model` as a user runs it, against real servers. `-s` prints what it says."""

import json
import shlex
import sys
from dataclasses import replace

import pytest
import torch
from transformers.models.smollm3.modeling_smollm3 import apply_rotary_pos_emb

from kvsplice.audit.live.requests import PLACEHOLDER
from kvsplice.audit.live.rows import REPLAYS, ReplayFolder
from kvsplice.policies.passages import llama_cpp_reuse
from tests.audit.conversations import case, chat
from tests.cli import as_json, invoke, on, write_lines
from tests.engine.bench import TOLERANCE, VISIBLE, gap
from tests.oracle import Oracle
from tests.real_servers.cases import CASES
from tests.real_servers.models import smollm2, smollm3
from tests.real_servers.server import EXACT, llama_server, mlx_server, ollama_server
from tests.tiny import SMOL

SHORT = [name for name, (least, *_) in CASES.items() if least == 8 and name != "only added to"]
DELETIONS = ("first exchange deleted", "middle exchange deleted", "a word deleted")


def audit(folder, names, model, *flags, gguf=None):
    cases = [case(chat(*CASES[name][1]), chat(*CASES[name][2]), id=name) for name in names]
    with llama_server(folder / "server.log", *flags, model=gguf) as url:
        words = ("audit", write_lines(folder / "cases.jsonl", cases), "--server", url, "--max-tokens", 2)
        print(invoke(*words, *on(model, folder / "run")).stdout)
    result = as_json(*words, "--out", folder / "run")
    found = result["explanation"]
    # Cases this short cannot tell 8 from 16, so the server's own policy need only be as good as the first.
    own = next(fit for fit in found["fits"] if fit["policy"] == ("llama.cpp:8" if 8 in flags else "prefix"))
    assert {**found["fits"][0], "policy": ""} == {**own, "policy": ""}
    return result, found, own


def test_it_names_the_rule_of_a_server_with_its_usual_slots_and_rounding(tmp_path):
    result, found, own = audit(tmp_path, DELETIONS, SMOL, "--cache-reuse", 8)
    assert (found["policy"].startswith("llama.cpp:"), own["stale"], own["exact_counts"]) == (True, 3, 3)
    assert result["warm"]["median_gap"] > found["tolerance"] > result["second_cold"]["largest_gap"]


@pytest.mark.parametrize("flags", [(), ("--cache-reuse", 8)], ids=["prefix", "llama.cpp:8"])
def test_smollm3_is_explained_while_every_layer_has_rotary_positions(tmp_path, flags):
    folder, gguf = smollm3(tmp_path, rotary=[1, 1, 1])
    _, found, own = audit(tmp_path, SHORT, folder, *EXACT, *flags, gguf=gguf)
    assert found["policy"].startswith("llama.cpp:" if flags else "prefix")
    assert own["exact_counts"] == found["compared"] == len(SHORT)
    assert own["largest_gap"] < TOLERANCE


def test_no_policy_explains_smollm3_since_the_server_rotates_keys_that_have_no_positions(tmp_path):
    # llama.cpp takes every fourth layer to have no rotary positions, as in the released model.
    folder, gguf = smollm3(tmp_path, rotary=[1, 1, 1, 0, 1])
    _, found, own = audit(tmp_path, SHORT, folder, *EXACT, "--cache-reuse", 8, gguf=gguf)
    assert (found["policy"], own["exact_counts"]) == (None, len(SHORT))
    assert found["largest_cold_gap"] < TOLERANCE
    assert own["predicted"] == len(SHORT) - own["stale"]
    assert min(fit["largest_gap"] for fit in found["fits"]) > VISIBLE

    top = ReplayFolder(tmp_path / "run")[REPLAYS][SHORT[0]].warm.first_tokens
    log_probs = with_keys_rotated_in_layer(3, Oracle(folder), *CASES[SHORT[0]][1:3])
    left = gap([log_probs[entry.token_id].item() for entry in top], [entry.log_prob for entry in top])
    print(f"With that layer's moved keys rotated too, the gap is {left:.5f}")
    assert left < TOLERANCE


def posting(url, body):
    """A shell command that sends one request."""
    script = "import httpx, sys; httpx.post(sys.argv[1], content=sys.argv[2], timeout=60).raise_for_status()"
    return shlex.join([sys.executable, "-c", script, url, json.dumps(body)])


def audit_with_reset(folder, url, command, *flags):
    names = ("first exchange deleted", "rolled back", "a word deleted")
    cases = [case(chat(*CASES[name][1]), chat(*CASES[name][2]), id=name) for name in names]
    words = ("audit", write_lines(folder / "cases.jsonl", cases), "--server", url, "--out", folder / "run", *flags)
    print(invoke(*words, "--max-tokens", 8, "--reset-command", command).stdout)
    result = as_json(*words, "--max-tokens", 8, "--reset-command", command)
    assert (result["tested"], result["warm"]["flips"]["count"]) == (len(names), 0)
    assert result["second_cold"]["largest_gap"] < TOLERANCE


def test_ollama_is_reset_by_unloading_its_model(tmp_path):
    with ollama_server(tmp_path / "server.log", context=2048) as url:
        audit_with_reset(tmp_path, url, posting(f"{url}/api/generate", {"model": "tested", "keep_alive": 0}))


def test_mlx_lm_is_reset_by_a_restart(tmp_path):
    pid_file = tmp_path / "pid"
    with mlx_server(tmp_path / "server.log", "0.31.2", smollm2(tmp_path / "model"), pid_file) as url:
        until_it_answers = (
            f"until {posting(f'{url}/v1/completions', {'prompt': 'Hi', 'max_tokens': 1})}; do sleep 1; done"
        )
        restart = f"kill -KILL $(cat {shlex.quote(str(pid_file))}); {until_it_answers}"
        audit_with_reset(tmp_path, url, restart, "--served-model", "default_model")


def with_keys_rotated_in_layer(layer, oracle, cached, visible):
    """The first token's log-probabilities under `llama.cpp:8`, for a case with one deletion."""
    history, prompt = (oracle.encode(oracle.render(*turns)) for turns in ((*cached, PLACEHOLDER), visible))
    (moved,) = llama_cpp_reuse(history, prompt, 8)
    past = oracle.spliced(prompt[: moved.visible_end], [(moved.visible, moved.length, history, moved.cached)])
    keys = past.layers[layer][0].clone()
    cos, sin = oracle.model.model.rotary_emb(keys, torch.tensor([[moved.visible - moved.cached]]))
    keys[:, :, moved.visible :] = apply_rotary_pos_emb(keys, keys, cos, sin)[1][:, :, moved.visible :]
    layers = [(keys, values) if index == layer else (own, values) for index, (own, values) in enumerate(past.layers)]
    return oracle.log_probs(oracle.extend(replace(past, layers=tuple(layers)), prompt[moved.visible_end :]))
