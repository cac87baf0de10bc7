"""Reading, mixing and steering the cache give in the sandbox what they give locally."""

import torch
from transformers import Cache

import kvsplice
from tests.audit.conversations import case, tool, tool_chat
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


def of_turns(model):
    start = model.conversation(["Who is A?", "The first.", "Who is B?", "The capital of you."])
    edited = start.edit(0, "What is the largest word?")
    patched = edited.patch(2, model.conversation(["Yes.", "No.", "Where is A?"]))
    longer = patched.then(["Which?", "The word."]).edit(2, "Who?").refresh(3, [0, -1])
    states = [start, edited, patched, longer, longer.mix(0.5, turn=3).steer({1: torch.ones(2, 8)}, turn=0)]
    inputs = model.model_inputs_all(states[:2], PROBE)
    numbers = {
        "scores": [list(found.values()) for found in model.log_probs_all(states, PROBE, ANSWERS)],
        "attention": longer.attention(PROBE, turn=[0, 2]).to_numpy(copy=True),
        "kv": longer.kv(1, turn=2)[1][0],
        "batch": next(given.layers[2].keys for given in inputs.values() if isinstance(given, Cache)),
    }
    written = [
        *model.ask_all(states[:2], PROBE, max_tokens=4, temperature=1, seed=[1, 2]),
        longer.ask(PROBE, think=3, max_tokens=2),
    ]
    return {name: torch.as_tensor(value).clone() for name, value in numbers.items()}, [
        (own, own.trace) for own in written
    ]


def test_any_turn_in_the_sandbox(server, deployed, tiny):
    folder = deployed(tiny("gemma2", real="qwen3"))
    local, local_texts = of_turns(kvsplice.load(folder, dtype="float32"))
    with Proxy(server.url, sandboxed=True) as proxy:
        remote, remote_texts = of_turns(kvsplice.load(folder, remote=True, host=proxy.url))
    torch.testing.assert_close(remote, local, atol=1e-3, rtol=0)
    assert (remote_texts, bool(local_texts[-1][1])) == (local_texts, True)
    assert len({round(score, 3) for score in local["scores"][:, 0].tolist()}) == 5


def of_an_agent(model, run):
    cached, visible = tool_chat("Lima", 20), tool_chat("Lima", 35, "How warm was it?")
    start = model.conversation(cached, tools=[tool("weather")])
    replaced, served = start.replace(1, "Lima", "the capital"), start.serve(visible, "keep-downstream")
    last = range(-12, -2)
    states = [
        replaced,
        replaced.refresh(positions=last),
        replaced.mix(0.5, positions=last),
        replaced.steer({1: torch.ones(2, 8)}, positions=[-3, -9]),
        replaced.patch(3, model.conversation(tool_chat("Chad", 99)), layers=[1, 2], heads=0),
        served.then(["The first."]).serve([*cached[:1], "No.", "Why?"], "llama.cpp:4").then(["Yes."]),
    ]
    numbers = {
        "scores": [list(found.values()) for found in model.log_probs_all(states, PROBE, ANSWERS)],
        "next": served.next_token(prefill="The").sort_index().log_prob.tolist(),
        "chosen": list(replaced.choose("Which?", ["red", "tan", "blue"]).probabilities.values()),
        "kv": torch.stack([kv[2][1] for kv in model.kv_all(states, 2, positions=[-1, 5, -9])]),
        "blended": list(start.serve(visible, "cacheblend:30").log_probs(None, ANSWERS).values()),
        "mapped": served.effect_map(None, ANSWERS[:2], by="kv", layers=1).effect.tolist(),
        "opened": list(model.open_case(run, "one", "keep-replies").log_probs(None, ANSWERS).values()),
    }
    written = served.ask(prefill="The first", max_tokens=4)
    return {name: torch.as_tensor(value).clone() for name, value in numbers.items()}, written


def test_an_agents_states_in_the_sandbox(server, deployed, tiny, tmp_path):
    folder = deployed(tiny("gemma2", real="qwen3"))
    model = kvsplice.load(folder, dtype="float32")
    edit = case(tool_chat("Lima", 20), tool_chat("Chad", 20, "Where?"), tools=[tool("weather")])
    kvsplice.run_audit([edit], model, policies="keep-replies", max_tokens=2, out=tmp_path, progress=False)
    local, local_text = of_an_agent(model, tmp_path)
    with Proxy(server.url, sandboxed=True) as proxy:
        remote, remote_text = of_an_agent(kvsplice.load(folder, remote=True, host=proxy.url), tmp_path)
    torch.testing.assert_close(remote, local, atol=1e-3, rtol=0)
    assert remote_text == local_text
    assert len({round(score, 4) for score in local["scores"][:, 0].tolist()}) == 6
