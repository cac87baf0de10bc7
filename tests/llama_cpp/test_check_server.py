"""`check-server` as a user runs it, against llama.cpp with and without reuse of moved tokens.

The words are drawn afresh on each run, so the second test fails by chance at most once in a thousand.
"""

import json

from tests.cli import invoke
from tests.llama_cpp.server import llama_server


def check(tmp_path, *flags, code):
    with llama_server(tmp_path / "server.log", *flags) as url:
        print(invoke("check-server", url, "--out", tmp_path / "run", code=code).stdout)
    result = json.loads(invoke("check-server", url, "--out", tmp_path / "run", "--json", code=code).stdout)
    return result, {scenario["name"]: scenario for scenario in result["scenarios"]}


def test_cache_reuse_is_stale(tmp_path):
    result, scenarios = check(tmp_path, "--cache-reuse", 256, code=1)
    assert (result["verdict"], scenarios["deleted-turn"]["verdict"]) == ("STALE", "STALE")
    moved = {name for name, scenario in scenarios.items() if scenario["cached_tokens"] > 256} - {"rolled-back-turn"}
    assert moved == {"deleted-turn", "reordered-passages"}
    assert {name for name, scenario in scenarios.items() if scenario["verdict"] == "STALE"} <= moved


def test_the_default_server_is_not(tmp_path):
    result, scenarios = check(tmp_path, code=0)
    assert result["verdict"] == "NONE-FOUND"
    assert all(scenario["log_probs"] and scenario["cached_tokens"] for scenario in scenarios.values())
    assert scenarios["rolled-back-turn"]["cached_tokens"] > 256 > scenarios["deleted-turn"]["cached_tokens"]
