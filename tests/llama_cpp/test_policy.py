"""The audit's `llama.cpp:N` policy and the engine, against the server that they simulate. `-s` prints the gaps."""

import httpx
import pytest
from kvsplice.interventions.queries import Score

from kvsplice.audit.policies import NAMED, RECOMPUTE, serve
from kvsplice.audit.transcript import Transcript
from kvsplice.servers.client import Server
from kvsplice.servers.words import passage
from tests.engine.bench import TOLERANCE, VISIBLE, Bench, gap
from tests.llama_cpp.convert import convert
from tests.llama_cpp.server import EXACT, llama_server
from tests.tiny import SMOL

BOAT = ("My boat is called Heron.", "That is a fine name.")
OVEN = ("The oven runs hot, so I bake at a lower setting.", "That should keep the crust from burning.")
TRAIN = ("I take the early train to the coast on Fridays.", "It must be quiet at that hour.")
PIANO = ("Our piano has not been tuned since the move.", "A tuner could put that right in an hour.")
ASK = "What is my boat called?"
LONG = (passage(256, "7"), "I have read it.")

# Per case: N, the cached turns, the visible turns, and how many stretches the server should move.
CASES = {
    "first exchange deleted": (8, (*BOAT, *OVEN), (*OVEN, ASK), 1),
    "middle exchange deleted": (8, (*TRAIN, *BOAT, *OVEN), (*TRAIN, *OVEN, ASK), 1),
    "two exchanges deleted together": (8, (*BOAT, *TRAIN, *OVEN), (*OVEN, ASK), 1),
    "two exchanges deleted apart": (8, (*BOAT, *OVEN, *TRAIN, *PIANO), (*OVEN, *PIANO, ASK), 2),
    "a sentence deleted": (8, (f"{BOAT[0]} {OVEN[0]}", OVEN[1]), (*OVEN, ASK), 1),
    "a word deleted": (8, ("My old boat is called Heron.", BOAT[1]), (*BOAT, ASK), 1),
    "exchanges swapped": (8, (*BOAT, *OVEN), (*OVEN, *BOAT, ASK), 1),
    "a deletion, then an edit": (8, (*BOAT, *OVEN, *TRAIN, *PIANO), (*OVEN, "Hello.", TRAIN[1], *PIANO, ASK), 1),
    "the whole prompt is in the cache": (8, (*BOAT, *OVEN, ASK, "Heron."), (*OVEN, ASK), 1),
    "a word replaced": (8, (*BOAT, *OVEN), ("My boat is called Plover.", BOAT[1], *OVEN, ASK), 0),
    "an exchange inserted": (8, (*BOAT, *OVEN), (*TRAIN, *BOAT, *OVEN, ASK), 0),
    "rolled back": (8, (*OVEN, *BOAT), (*OVEN, ASK), 0),
    "only added to": (8, BOAT, (*BOAT, ASK), 0),
    "asked again": (8, (*BOAT, ASK, "Heron."), (*BOAT, ASK), 0),
    "a long stretch kept": (256, (*BOAT, *LONG), (*LONG, ASK), 1),
    "a stretch too short to keep": (256, (*BOAT, *OVEN), (*OVEN, ASK), 0),
}


def messages(turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


class Replay:
    """One case put to the server, warm and then cold, beside the engine's predictions."""

    def __init__(self, bench, server, cached, visible):
        self.bench = bench
        self.transcript = Transcript(bench.chat, messages(cached), messages(visible), None, len(visible) - 1)
        # As token ids, since the chat endpoint would leave a final reply open.
        history = {"prompt": self.transcript.cached, "n_predict": 1, "cache_prompt": False}
        httpx.post(f"{server.url.removesuffix('/v1')}/completion", json=history, timeout=300).raise_for_status()
        self.warm = server.ask(messages(visible), max_tokens=1)
        assert self.warm.prompt_tokens == len(self.transcript.visible)

    def gap(self, reply, policy):
        """The largest, in nats, over the server's twenty likeliest tokens."""
        top = reply.top_log_probs[0]
        assert len(top) == 20
        query = Score(serve(policy, self.transcript).state, tuple((candidate.token_id,) for candidate in top))
        return gap(self.bench.engine().run([query])[0], [candidate.log_prob for candidate in top])


@pytest.fixture(scope="module")
def smol():
    return Bench(SMOL)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    logs = tmp_path_factory.mktemp("servers")
    with (
        llama_server(logs / "8.log", *EXACT, "--cache-reuse", 8) as short,
        llama_server(logs / "256.log", *EXACT, "--cache-reuse", 256) as long,
        Server(short) as first,
        Server(long) as second,
    ):
        yield {8: first, 256: second}


@pytest.mark.parametrize("name", CASES)
def test_the_policy_predicts_the_server(smol, servers, name):
    least, cached, visible, moved = CASES[name]
    replay, policy = Replay(smol, servers[least], cached, visible), f"llama.cpp:{least}"
    served, predicted = serve(policy, replay.transcript), replay.gap(replay.warm, policy)
    fresh = replay.gap(replay.warm, RECOMPUTE) if moved else predicted
    print(f"\n{name}: {replay.warm.cached_tokens} reused; gap {predicted:.5f}, and {fresh:.5f} from recompute")
    assert (served.reused, len(served.stale)) == (replay.warm.cached_tokens, moved)
    assert predicted < TOLERANCE
    assert fresh > VISIBLE or not moved


@pytest.mark.parametrize("rotary", [[1, 1, 1], [1, 1, 1, 0, 1]])
def test_no_policy_explains_smollm3_once_it_has_a_layer_without_rotary_positions(tiny, tmp_path, rotary):
    # llama.cpp takes every fourth layer to be such a layer, as in the released model.
    folder = tiny("smollm3", num_hidden_layers=len(rotary), no_rope_layers=rotary)
    model, (_, cached, visible, _) = convert(folder, tmp_path / "tiny.gguf"), CASES["first exchange deleted"]
    with llama_server(tmp_path / "log", *EXACT, "--cache-reuse", 8, model=model) as url, Server(url) as server:
        assert server.find_cold_switch() == "cache_prompt"
        replay = Replay(Bench(folder), server, cached, visible)
        cold = server.ask(messages(visible), max_tokens=1, cold=True)
    policies = (*NAMED, "window:4", "window:16", "chunks:0", "chunks:4", "llama.cpp:8")
    gaps = {policy: replay.gap(replay.warm, policy) for policy in policies}
    cold_gap = replay.gap(cold, RECOMPUTE)
    print(f"\nrotary layers {rotary}: cold {cold_gap:.5f}; warm", {name: round(gaps[name], 5) for name in gaps})
    assert (cold.cached_tokens, replay.warm.cached_tokens) == (0, serve("llama.cpp:8", replay.transcript).reused)
    assert cold_gap < TOLERANCE
    assert gaps["llama.cpp:8"] < TOLERANCE if all(rotary) else min(gaps.values()) > VISIBLE
