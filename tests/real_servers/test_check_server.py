"""`check-server` as a user runs it, against servers with known faults and their mended releases. `-s` prints it.

Each test puts the scenario that shows the fault, and its slow twin puts them all. The words are drawn afresh on each
run, so a sound server fails by chance at most once in a thousand.
"""

import json
import shlex

import pytest
from click.testing import CliRunner
from transformers import AutoTokenizer

from kvsplice.commands import main
from kvsplice.servers.rows import TRIALS, CheckFolder
from tests.cli import as_json
from tests.engine.bench import slow
from tests.real_servers import models
from tests.real_servers.server import llama_server, mlx_server, ollama_server, transformers_server, vllm_server
from tests.tiny import SMOL

SHORT = ("--passage-tokens", 16, "--longest-tokens", 64)
both_ways = pytest.mark.parametrize("whole", [False, slow(True)], ids=["quick", "whole"])


def check(url, folder, *flags, only=(), has_a_cache=True):
    """The stale scenarios, and the result. Every scenario that was run must have been tested."""
    words = ["check-server", url, "--out", folder / "run", *flags, *(w for name in only for w in ("--scenario", name))]
    done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    print(done.stdout)
    if not has_a_cache and "cache seems to be off" in done.stderr:
        return set(), None
    assert done.exit_code in (0, 1), done.stderr[-2000:]
    result = as_json(*words, code=done.exit_code)
    stale = {scenario["name"] for scenario in result["scenarios"] if scenario["verdict"] == "STALE"}
    assert (result["verdict"], done.exit_code) == (("STALE", 1) if stale else ("NONE-FOUND", 0))
    return stale, result


@both_ways
@pytest.mark.parametrize("reuses", [True, False], ids=["reuse", "default"])
def test_llama_cpp_is_stale_only_where_it_moves_tokens(tmp_path, reuses, whole):
    with llama_server(tmp_path / "server.log", *(("--cache-reuse", 16) if reuses else ())) as url:
        stale, result = check(
            url,
            tmp_path,
            "--passage-tokens",
            32,
            "--longest-tokens",
            96,
            "--max-tokens",
            2,
            only=() if whole else ["deleted-turn"],
        )
    assert "deleted-turn" in stale if reuses else not stale
    # Its rule stops at the first new token, and in these one comes before all that could be moved.
    assert stale.isdisjoint({"edited-turn", "rewritten-reply"})
    assert all(scenario["log_probs"] for scenario in result["scenarios"])


@both_ways
@pytest.mark.parametrize("version", ["0.31.1", slow("0.31.2")])
def test_mlx_lm_kept_the_tokens_where_prompts_part(tmp_path, version, whole):
    with mlx_server(tmp_path / "server.log", version, models.smollm2(tmp_path / "model", thinking=True)) as url:
        flags = ("--served-model", "default_model", *SHORT)
        stale, _ = check(url, tmp_path, *flags, only=() if whole else ["parting-token"])
    assert "parting-token" in stale if version == "0.31.1" else not stale


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.31.0", "0.31.2"])
def test_mlx_lm_once_mixed_up_concurrent_prompts(tmp_path, version):
    with mlx_server(tmp_path / "server.log", version, models.smollm2(tmp_path / "model")) as url:
        stale, _ = check(url, tmp_path, "--served-model", "default_model", *SHORT, only=["concurrent"])
    assert bool(stale) == (version == "0.31.0")


@both_ways
@pytest.mark.parametrize("version", ["4.57.6", slow("5.27.1")])
def test_transformers_serve_kept_its_own_reply(tmp_path, version, whole):
    # It gives only text, and the smallest model does not name the word in every scenario even while it is visible.
    model = models.LARGER if whole else SMOL
    with transformers_server(tmp_path / "server.log", version) as url:
        flags, only = ("--served-model", model, *SHORT), () if whole else ["rewritten-reply"]
        stale, _ = check(url, tmp_path, *flags, only=only, has_a_cache=version == "4.57.6")
    assert stale == ({"rewritten-reply"} if version == "4.57.6" else set())


@both_ways
def test_ollama_gets_only_prompts_that_it_does_not_cut(tmp_path, whole):
    with ollama_server(tmp_path / "server.log", context=256) as url:
        stale, result = check(url, tmp_path, "--max-tokens", 2, only=() if whole else ["rolled-back-turn"])
    assert stale <= {"overflow"}
    assert result["settings"]["fit"]["passage_tokens"] < 256
    assert not whole or "overflow" not in result["not_run"]
    stored, tokenizer = CheckFolder(tmp_path / "run"), AutoTokenizer.from_pretrained(SMOL)
    for trial in (trial for trial in stored[TRIALS].values() if trial.history_tokens):
        history = stored.begun.settings.requests(trial).history
        prompt = tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)
        assert trial.history_tokens == pytest.approx(len(tokenizer.encode(prompt)), abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
@pytest.mark.parametrize("server", ["llama.cpp", "ollama"])
def test_a_tiny_hybrid_is_rolled_back_soundly(tmp_path, server, family):
    _, gguf = models.hybrid(family, tmp_path)
    log = tmp_path / "server.log"
    with llama_server(log, model=gguf) if server == "llama.cpp" else ollama_server(log, 4096, gguf) as url:
        stale, result = check(url, tmp_path, "--longest-tokens", 512)
    assert (stale, result["settings"]["fit"]["may_be_hybrid"]) == (set(), True)


@pytest.mark.slow
def test_mlx_lm_once_kept_what_it_wrote_for_a_client_that_hung_up(tmp_path):
    with mlx_server(tmp_path / "server.log", "0.26.4", models.smollm2(tmp_path / "model")) as url:
        stale, result = check(url, tmp_path, "--served-model", "default_model", *SHORT, only=["abandoned-stream"])
    assert (stale, result["reproduction"]["manner"]) == ({"abandoned-stream"}, "abandoned")


@pytest.mark.slow
def test_vllm_is_sound_over_the_whole_check(tmp_path):
    with vllm_server(tmp_path / "server.log") as url:
        assert not check(url, tmp_path)[0]


@pytest.mark.slow
@pytest.mark.parametrize("resets", [False, True], ids=["reloaded", "reloaded and reset"])
def test_vllm_reads_an_old_adapters_cache_after_it_is_reloaded(tmp_path, resets):
    first, second = (models.adapter(tmp_path / name, seed) for seed, name in enumerate(("served", "next")))
    with vllm_server(tmp_path / "server.log", adapter=first) as url:
        posts = [("v1/unload_lora_adapter", {}), ("v1/load_lora_adapter", {"lora_path": str(first)})]
        curls = (
            shlex.join(["curl", "-sf", f"{url}/{path}", "--json", json.dumps({"lora_name": "mine", **fields})])
            for path, fields in posts + [("reset_prefix_cache", {})] * resets
        )
        command = " && ".join([f"cp {second}/* {first}", *curls])
        flags = ("--served-model", "mine", "--between-command", command)
        stale, _ = check(url, tmp_path, *flags, only=["changed-model"])
    assert stale == (set() if resets else {"changed-model"})
