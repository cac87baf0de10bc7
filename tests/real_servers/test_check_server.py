"""`check-server` as a user runs it, against llama.cpp with and without reuse of moved tokens.

The words are drawn afresh on each run, so the second test fails by chance at most once in a thousand.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli import ROOT, invoke
from tests.real_servers.server import llama_server


def check(folder, *flags):
    with llama_server(folder / "server.log", *flags, share=0.5) as url:
        words = ["check-server", url, "--out", str(folder / "run")]
        done = subprocess.run([sys.executable, ROOT / "cli.py", *words], capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode in (0, 1), done.stderr
    return words, done.returncode


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    """Side by side, since two servers with a core each finish sooner than each in turn with both."""
    with ThreadPoolExecutor() as pool:
        reusing = pool.submit(check, tmp_path_factory.mktemp("reusing"), "--cache-reuse", 256)
        default = pool.submit(check, tmp_path_factory.mktemp("default"))
    return {"reusing": reusing, "default": default}


def stored(check):
    words, code = check.result()
    result = json.loads(invoke(*words, "--json", code=code).stdout)
    return (result["verdict"], code), {scenario["name"]: scenario for scenario in result["scenarios"]}


def test_cache_reuse_is_stale(checks):
    outcome, scenarios = stored(checks["reusing"])
    assert outcome == ("STALE", 1)
    moved = {name for name, scenario in scenarios.items() if scenario["cached_tokens"] > 256} - {"rolled-back-turn"}
    assert moved == {"deleted-turn", "reordered-passages"}
    assert {name for name, scenario in scenarios.items() if scenario["verdict"] == "STALE"} <= moved


def test_the_default_server_is_not(checks):
    outcome, scenarios = stored(checks["default"])
    assert outcome == ("NONE-FOUND", 0)
    assert all(scenario["log_probs"] and scenario["cached_tokens"] for scenario in scenarios.values())
    assert scenarios["rolled-back-turn"]["cached_tokens"] > 256 > scenarios["deleted-turn"]["cached_tokens"]
