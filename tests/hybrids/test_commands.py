"""Beds, sweeps and audits on hybrids."""

import pytest
from kvsplice.beds.sweep import DIRECTIONS

from tests.audit.conversations import audit, case, chat
from tests.audit.test_lasting import TURNS, sliding
from tests.cli import invoke, items, measurements, on, refusal
from tests.engine.bench import VISIBLE, close, slow
from tests.hybrids.oracle import Stale, Uncached, Unrewinding


@pytest.mark.parametrize("family", ["qwen3_5_text", slow("falcon_h1"), slow("nemotron_h")])
def test_a_sweep_over_memory_splices_each_kind_alone(tiny, tmp_path, family):
    invoke("sweep", "--items", 1, "--over", "memory", "--readout", "words", *on(tiny(family), tmp_path))
    oracle, (item,) = Uncached(tiny(family)), items(tmp_path).values()
    parts = {"attention K/V": [], "recurrent state": []}
    for module in oracle.model.modules():
        if hasattr(module, "k_proj") or hasattr(module, "conv1d"):
            parts["attention K/V" if hasattr(module, "k_proj") else "recurrent state"].append(module)
    modules, reply = [*parts["attention K/V"], *parts["recurrent state"]], tuple(item["reply_ids"])
    openings = [oracle.opening(item[role]) for role in ("edited_question", "question")]
    fresh, stale = (oracle.inputs(opening + reply, modules=modules) for opening in openings)
    rows, found = {key[1]: row for key, row in measurements(tmp_path).items()}, []
    for name, part in parts.items():
        for direction, (base, other) in zip(DIRECTIONS, ((fresh, stale), (stale, fresh)), strict=True):
            row, start = rows[f"{direction}: {name}"], len(openings[0])
            spans = [Stale(start, len(reply), base, start), Stale(start, len(reply), other, start, part)]
            log_probs = oracle.after(openings[0] + reply + oracle.tail(row["prompt"]), spans, modules)[-1]
            yes, no = (log_probs[oracle.encode(word)[0]].item() for word in ("Yes", "No"))
            assert row["log_odds"] == close(yes - no)
            found.append(abs(row["log_odds"] - rows["off_recomputed"]["log_odds"]))
    assert min(found) > VISIBLE / 10


def test_what_has_no_meaning_is_refused_by_name(tiny, tmp_path):
    plain, hybrid = on(tiny("plain"), tmp_path / "plain"), on(tiny("qwen3_5_text"), tmp_path / "hybrid")
    assert "this model has none" in refusal("sweep", "--over", "memory", *plain)
    assert "they have no heads" in refusal("sweep", "--over", "memory", "--heads", 0, *hybrid)
    assert "--layers names none" in refusal("sweep", "--over", "memory", "--layers", 1, *hybrid)
    assert "Layer 0 is recurrent" in refusal("sweep", "--over", "kv", "--layers", 0, *hybrid)
    assert "has no recurrent layers" in refusal("audit", "examples", "--policy", "keep-recurrent", *plain)
    assert "moves only keys and values" in refusal("audit", "examples", "--policy", "llama.cpp:8", *hybrid)


@pytest.mark.parametrize(("family", "batch"), [("lfm2", 2), slow("qwen3_5_text", 2), slow("falcon_h1", 32)])
def test_a_server_that_cannot_rewind_over_a_whole_log(tiny, tmp_path, monkeypatch, family, batch):
    monkeypatch.setattr("kvsplice.audit.task._BATCH_CASES", batch)
    # The last two requests only add to the one before them, and meet the state that it left.
    turns = [*TURNS, "7 you", "7 No", "8 you"]
    log = [*sliding(TURNS), *({"id": f"r{end // 2}", "messages": chat(*turns[6:end])} for end in (13, 15))]
    folder = tiny(family, real="")
    rows, oracle = audit(folder, tmp_path, log, "--policy", "keep-recurrent")[1], Uncached(folder)
    server, divergences = Unrewinding(oracle.model), []
    server.read(oracle.encode(oracle.render(turns[0])))
    for number, request in enumerate(log[1:], 1):
        texts = [message["content"] for message in request["messages"]]
        server.read(server.ids + oracle.encode(texts[-2]))
        served, fresh = server.read(ids := oracle.encode(oracle.render(*texts))), oracle.after(ids)[-1]
        row = rows[f"r{number}", "keep-recurrent"]
        divergences.append((fresh.exp() * (fresh - served)).sum().item())
        assert (row["kl"], row["token_ids"][0]) == (pytest.approx(divergences[-1], abs=1e-5, rel=1e-2), served.argmax())
    assert max(divergences[:2]) < 1e-5 < min(divergences[2:])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_every_command_runs_with_its_defaults(tiny, tmp_path, family):
    options = on(tiny(family), tmp_path / "run")
    for words in (["bed", "vr", "fit", "edit", "own", "--items", 2], ["sweep", "--items", 2]):
        invoke(*words, *options, "--dry-run")
        invoke(*words, *options)
    invoke(
        "sweep",
        "--items",
        1,
        *(w for over in ("heads", "dose", "readers", "tokens", "memory") for w in ("--over", over)),
        *options,
    )
    cases = [case(chat("Who is A?", "The first."), chat("Who is the largest?", "The first.", "Why?"))]
    summary, _ = audit(tiny(family), tmp_path, cases)
    assert list(summary["policies"]) == ["recompute", "prefix", "chunks:16", "keep-recurrent"]
    invoke("report", tmp_path / "run")
