"""`alone` and `cacheblend` against their rules written out in plain transformers."""

import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import kvsplice
from tests.audit.conversations import audit, case, chat
from tests.audit.test_lasting import TURNS, sliding
from tests.audit.test_policies import assert_row
from tests.cli import as_json, on, refusal, write_lines
from tests.engine.bench import slow
from tests.oracle import Oracle, Past
from tests.tiny import SMOL

FIRST = "Kettles boil water quickly when their lids are closed, and slowly when not"
SECOND = "Owls hunt mice at night, because they hear very well in the dark"
THIRD = "Zinc keeps iron from rusting for many years, even out of doors"
REPLY, QUESTION, CHOICES = "Noted", "Well?", ["red", "pale sky blue"]
OLD = f"My code is red\n\n{FIRST}\n\n{SECOND}\n\n{THIRD}"
NEW = f"My code is pale sky blue\n\n{SECOND}\n\n{FIRST}\n\n{THIRD}"
EDIT = case(chat(OLD, REPLY), chat(NEW, REPLY, QUESTION), choices=CHOICES)
MODELS = ["plain", slow("smol")]


def place(oracle, whole, text):
    start, end = (oracle.tokenizer(whole).char_to_token(whole.index(text) + at) for at in (0, len(text) - 1))
    return range(start, end + 1)


@pytest.mark.parametrize("family", MODELS)
def test_alone_matches_paragraphs_that_are_encoded_by_themselves(tiny, tmp_path, family):
    model = SMOL if family == "smol" else tiny(family)
    rows, oracle = audit(model, tmp_path, [EDIT], "--policy", "alone:0,alone:3,alone:999")[1], Oracle(model)
    text = oracle.render(NEW, REPLY, QUESTION)
    visible, places = oracle.encode(text), [place(oracle, text, paragraph) for paragraph in (SECOND, FIRST, THIRD)]
    for first in (0, 3):
        spans = [(p.start + first, len(p) - first, visible[p.start : p.stop], first) for p in places]
        row = rows["one", f"alone:{first}"]
        assert row["stale"] == [[p.start + first, p.stop] for p in places]
        assert_row(oracle, row, oracle.spliced(visible, spans), oracle.prefill(visible), CHOICES)
        assert row["saved_tokens"] == sum(len(p) - first for p in places)
    assert rows["one", "alone:999"]["idle"] == "It reused nothing beyond the common prefix."


@torch.no_grad()
def blended(oracle, visible, stored, reused, percent):
    """LMCache's way: every token passes the first layer, and at the second only the most deviant go on."""
    decoder, positions = oracle.model.model, torch.arange(len(visible))
    hidden, layers = decoder.embed_tokens(torch.tensor([visible])), []
    for number, layer in enumerate(decoder.layers):
        attention, normed = layer.self_attn, layer.input_layernorm(hidden)
        queries, keys, values = (
            project(normed).view(1, len(positions), -1, attention.head_dim).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        queries, keys = apply_rotary_pos_emb(queries, keys, *decoder.rotary_emb(hidden, positions[None]))
        all_keys, all_values = (tensor.clone() for tensor in stored.layers[number])
        if number == 1:
            deviation = ((keys - all_keys) ** 2).sum((0, 1, 3))[reused]
            chosen = {reused[index] for index in deviation.topk(int(len(reused) * percent / 100)).indices}
            positions = torch.tensor([p for p in range(len(visible)) if p in chosen or p not in reused])
            hidden, queries, keys, values = (x[..., positions, :] for x in (hidden, queries, keys, values))
        all_keys[:, :, positions], all_values[:, :, positions] = keys, values
        layers.append((all_keys, all_values))
        sees = positions[:, None] >= torch.arange(len(visible))
        read = torch.nn.functional.scaled_dot_product_attention(queries, all_keys, all_values, sees, enable_gqa=True)
        hidden = hidden + attention.o_proj(read.transpose(1, 2).flatten(2))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return Past(visible, tuple(layers), oracle.model.lm_head(decoder.norm(hidden))[0, -1]), chosen


@pytest.mark.parametrize("family", MODELS)
def test_cacheblend_matches_the_rule_applied_layer_by_layer(tiny, tmp_path, family):
    model = SMOL if family == "smol" else tiny(family)
    old, new = (f"My code is {code}. {FIRST}. {SECOND}." for code in CHOICES)
    edit = case(chat(old, REPLY), chat(new, REPLY, QUESTION), choices=CHOICES)
    policies = "chunks:0,cacheblend:0,cacheblend:15,cacheblend:60,cacheblend:100"
    rows, oracle = audit(model, tmp_path, [edit], "--policy", policies)[1], Oracle(model)
    cached = oracle.encode(oracle.tokenizer.apply_chat_template(chat(old, REPLY), tokenize=False))
    visible = oracle.encode(oracle.render(new, REPLY, QUESTION))
    shift = len(oracle.encode(new)) - len(oracle.encode(old))
    ((start, end),) = rows["one", "chunks:0"]["stale"]
    assert visible[start:end] == cached[start - shift :]
    reused, fresh, moved = list(range(start, end)), oracle.prefill(visible), oracle.prefill(cached, shift)
    stored = oracle.overwrite(fresh, start, moved, start - shift, end - start)
    for percent in (15, 60):
        past, chosen = blended(oracle, visible, stored, reused, percent)
        row = rows["one", f"cacheblend:{percent}"]
        assert {p for stale in row["stale"] for p in range(*stale)} == set(reused) - chosen
        assert_row(oracle, row, past, fresh, CHOICES)
        prefix = rows["one", "chunks:0"]["reused_tokens"] - len(reused)
        assert row["choosing_tokens"] == pytest.approx((end - prefix) / len(fresh.layers))
        assert 0 <= len(reused) - len(chosen) - row["choosing_tokens"] - row["saved_tokens"] < 1

    measured = ("text", "kl", "choice_log_probs", "stale")
    for policy, same in (("cacheblend:100", "recompute"), ("cacheblend:0", "chunks:0")):
        assert [rows["one", policy][key] for key in measured] == [rows["one", same][key] for key in measured]
    assert rows["one", "cacheblend:100"]["saved_tokens"] < 0


def test_a_log_gives_the_same_rows_in_any_batches_and_from_python(tiny, tmp_path, monkeypatch):
    turns = [f"{text} {(FIRST, SECOND, THIRD)[number % 3]}" for number, text in enumerate(TURNS)]
    policies = ["cacheblend:30", "alone:2"]
    whole = audit(tiny("plain"), tmp_path, sliding(turns), "--policy", ",".join(policies), "--probes")[1]
    monkeypatch.setattr("kvsplice.audit.task._BATCH_CASES", 1)
    model = kvsplice.load(tiny("plain"), dtype="float32")
    singly = kvsplice.run_audit(sliding(turns), model, policies=policies, max_tokens=6, progress=False)["answers"]
    assert sum(bool(row["stale"]) for row in singly) >= 6
    for row in singly:
        stored = whole[row["case"], row["policy"]]
        assert (row["stale"], row["kl"]) == (stored["stale"], pytest.approx(stored["kl"], abs=1e-4))
    holders = model.open_case(tmp_path / "run", "r3", "cacheblend:30").tokens().kv
    stale = [p for part in whole["r3", "cacheblend:30"]["stale"] for p in range(*part)]
    assert holders[holders == "stale"].index.tolist() == stale


def test_a_dry_run_loads_no_weights_and_bounds_the_work(tiny, tmp_path, no_weights):
    words = ["audit", write_lines(tmp_path / "cases.jsonl", [EDIT]), *on(tiny("plain"), tmp_path / "run"), "--dry-run"]
    few, many = (as_json(*words, "--policy", f"cacheblend:{percent}")["encoded_tokens"] for percent in (10, 90))
    assert few < many


def test_what_cacheblend_cannot_mean_is_refused(tiny, tmp_path):
    words = ["audit", write_lines(tmp_path / "cases.jsonl", [EDIT]), "--out", tmp_path / "run", "--policy"]
    assert "less than or equal to 100" in refusal(*words, "cacheblend:101", "--model", tiny("plain"))
    assert "recurrent state" in refusal(*words, "cacheblend:15", "--model", tiny("qwen3_5"))
