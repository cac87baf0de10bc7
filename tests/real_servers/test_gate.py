"""The gate of `audit --server` on real servers: a sound one passes in spite of its rounding, and a stale one fails."""

from itertools import product

import pytest

from tests.audit.conversations import chat, system
from tests.cli import as_json, invoke, write_lines
from tests.real_servers.server import llama_server, vllm_server

pytestmark = pytest.mark.slow

RULES = (
    "You work at the left-luggage office of a railway station. The office opens at six in the morning and closes at "
    "ten at night, on every day of the year. Small bags go on the upper shelves, large cases go on the floor, and "
    "bicycles stand in the yard behind the office. Nothing may be left for longer than thirty days. Food, animals and "
    "anything that can burn are never accepted. Travellers pay when they collect, by card or in cash, and a lost "
    "ticket costs five pounds. If a traveller is late, be patient with them. If you do not know something, say so. "
    "Travellers tell you what they have left and where it is. Answer each of their questions in one short sentence."
)
# On a CPU, vLLM reuses blocks of 128 tokens, and its warm and cold answers agree exactly in a short prompt.
LONG_RULES = system(" ".join([RULES] * 5))
THINGS = ("suitcase", "rucksack", "violin", "bicycle", "parcel", "tent")
COLOURS = ("red", "green", "blue", "yellow")


def requests():
    """Two for each of 24 travellers. The second has dropped the first exchange."""
    for number, (thing, colour) in enumerate(product(THINGS, COLOURS), 11):
        turns = chat(
            f"Good morning, I came in on train {number} and I leave again tonight.",
            "Good morning, and welcome to the station.",
            f"I have left a {colour} {thing} with you, and your colleague put it on shelf {number + 30}.",
            f"Your {colour} {thing} is safe with us on shelf {number + 30}.",
            f"What colour is my {thing}?",
        )
        yield {"messages": [LONG_RULES, *turns[:3]]}
        yield {"messages": [LONG_RULES, *turns[2:]], "expected": colour}


def gated(url, folder, code):
    log = write_lines(folder.with_suffix(".jsonl"), list(requests()))
    words = ("audit", log, "--server", url, "--max-tokens", 128, "--out", folder)
    print(invoke(*words, "--fail-over", 0.05, code=code).stdout)
    audit = as_json(*words)
    assert audit["tested"] == audit["staleness"]["compared"] == 24
    return audit


def test_vllm_in_bfloat16_passes_three_times_running(tmp_path):
    with vllm_server(tmp_path / "server.log") as url:
        for attempt in range(3):
            audit = gated(url, tmp_path / f"run-{attempt}", code=0)
            assert audit["staleness"]["verdict"] == "NONE-FOUND"
            assert audit["warm"]["largest_gap"] < audit["control"]["largest_gap"]


def test_llama_cpp_passes_by_default_even_where_it_has_seen_the_prompts(tmp_path):
    with llama_server(tmp_path / "server.log") as url:
        for attempt in range(2):
            assert gated(url, tmp_path / f"run-{attempt}", code=0)["staleness"]["verdict"] == "NONE-FOUND"


def test_llama_cpp_is_found_stale_with_cache_reuse(tmp_path):
    with llama_server(tmp_path / "server.log", "--cache-reuse", 16) as url:
        assert gated(url, tmp_path / "run", code=1)["staleness"]["verdict"] == "STALE"
