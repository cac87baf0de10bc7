"""Reading, mixing and steering the cache give in the sandbox what they give locally."""

import torch
from transformers import Cache

import kvsplice
from tests.ndif.proxy import Proxy

PROBE, ANSWERS = "Does the reply fit?", ["Yes", "No capital"]


def observed(model):
    turns = ["Who is A?", "The first."]
    stale = model.splice("Who is B?", "What is the capital?", system="Answer.", before=turns, after=turns)
    steered = stale.steer({1: torch.ones(2, 8), 2: (stale.kv(2)[2][0], None)}, 0.5)
    states = [stale.mix(0), stale.mix(0.4, layers=[1, 2], heads=0, keys=False), steered]
    scores = [list(found.values()) for found in model.log_probs_all(states, PROBE, ANSWERS)]
    (cache,) = (given.layers[2].keys for given in steered.model_inputs(PROBE).values() if isinstance(given, Cache))
    numbers = {"scores": scores, "attention": steered.attention(PROBE).to_numpy(copy=True), "cache": cache}
    return {name: torch.as_tensor(value).clone() for name, value in numbers.items()}, steered.ask(PROBE, max_tokens=4)


def test_the_python_api_in_the_sandbox(server, deployed, tiny):
    # This server cannot switch to eager attention, and it deploys Gemma 2 with it.
    folder = deployed(tiny("gemma2"))
    local, local_text = observed(kvsplice.load(folder, dtype="float32"))
    with Proxy(server.url, sandboxed=True) as proxy:
        remote, remote_text = observed(kvsplice.load(folder, remote=True, host=proxy.url))
    torch.testing.assert_close(remote, local, atol=1e-3, rtol=0)
    assert remote_text == local_text
    assert len({round(score, 2) for score in local["scores"][:, 0].tolist()}) == 3
