"""A user's own policy, from the manual's example on."""

import re
import runpy

import pytest

import kvsplice
from kvsplice.user_code import fingerprint
from tests.audit.conversations import audit, case, chat
from tests.audit.test_lasting import TURNS, sliding
from tests.audit.test_policies import assert_row
from tests.cli import ROOT, as_json, invoke, on, refusal, write_lines
from tests.oracle import Oracle

(EXAMPLE,) = [
    block
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "repairs.md").read_text(), re.DOTALL)
    if "(kvsplice.Policy)" in block
]
REST, LATER = " today, so keep it.", " I live in Rome. That is all."
OLD, NEW = f"My code is red{REST}{LATER}", f"My code is 4172{REST}{LATER}"
EDIT = case(chat(OLD, "Noted"), chat(NEW, "Noted", "Well?"), choices=["red", "4172"])


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(EXAMPLE)
    return tmp_path / "mine.py"


@pytest.fixture(scope="module")
def model(tiny):
    return kvsplice.load(tiny("plain"), dtype="float32")


def test_the_manuals_policy_matches_the_oracle_and_gets_the_whole_audit(tiny, model, tmp_path, mine):
    assert len(EXAMPLE.splitlines()) < 30
    summary, rows = audit(tiny("plain"), tmp_path, [EDIT], "--policy", f"{mine}:Sentences,{mine}:Sentences:2,window:1")
    assert [*summary["policies"]] == ["recompute", "sentences:1", "sentences:2", "window:1"]
    oracle = Oracle(tiny("plain"))
    old, new = (
        oracle.tokenizer.apply_chat_template(chat(OLD, "Noted"), tokenize=False),
        oracle.render(NEW, "Noted", "Well?"),
    )
    cached, visible = oracle.encode(old), oracle.encode(new)
    for label, first_stale in (("sentences:1", LATER), ("sentences:2", " That is all.")):
        source, start = (len(oracle.encode(text[: text.index(first_stale)])) for text in (old, new))
        past = oracle.spliced(visible, [(start, len(cached) - source, cached, source)])
        assert_row(oracle, rows["one", label], past, oracle.prefill(visible), EDIT["choices"])

    policy = runpy.run_path(str(mine))["Sentences"]
    (_, row) = kvsplice.run_audit([EDIT], model, policies=policy(count=2), max_tokens=6, progress=False)["answers"]
    assert (row["policy"], row["kl"]) == ("sentences:2", pytest.approx(rows["one", "sentences:2"]["kl"], abs=1e-4))
    served = model.conversation(EDIT["cached"]).serve(EDIT["visible"], policy).log_probs(None, EDIT["choices"])
    assert served == pytest.approx(rows["one", "sentences:1"]["choice_log_probs"], abs=1e-4)

    mine.unlink()
    assert "⟦ That is all." in invoke("show", tmp_path / "run", "--policy", "sentences:2").stdout
    assert "sentences:2" in invoke("export", tmp_path / "run").stdout
    invoke("report", tmp_path / "run", "--out", tmp_path / "report.html")
    assert "sentences:2" in (tmp_path / "report.html").read_text()


def test_changed_code_is_refused_by_its_folder_and_by_a_merge(tiny, tmp_path, mine):
    cases = write_lines(tmp_path / "cases.jsonl", [EDIT, EDIT | {"id": "two"}])

    def words(out, *more):
        return [
            "audit",
            cases,
            "--max-tokens",
            2,
            "--policy",
            f"{mine}:Sentences",
            *on(tiny("plain"), tmp_path / out),
            *more,
        ]

    invoke(*words("run"))
    invoke(*words("s0", "--shard", "0/2"))
    mine.write_text(f"# Only a comment is new.\n\n{EXAMPLE}")
    invoke(*words("run"))
    assert ".!?" in EXAMPLE
    mine.write_text(EXAMPLE.replace(".!?", ",!?"))
    assert "rows of sentences:1 that were made by other code" in refusal(*words("run"))
    invoke(*words("s1", "--shard", "1/2"))
    assert "sentences:1 has other code" in refusal("merge", tmp_path / "s0", tmp_path / "s1", "--out", tmp_path / "all")


def test_a_fingerprint_follows_helpers_and_values_and_nothing_else():
    source = "import math, re, torch\nLIMIT = {3}\nV = torch.ones(2)\nsize = 0\nP = re.compile('a')\n"
    source += "def helper(x, y=1):\n    return x in LIMIT and math.exp(y) and V.size and P\n"
    source += "class Mine:\n    step = 5\n    def serve(self):\n        return [helper(n) for n in range(7)]\n"

    def of(text):
        exec(text, namespace := {"__name__": "notebook"})
        return fingerprint(namespace["Mine"])

    changes = [
        ("{3}", "{4}"),
        ("ones", "zeros"),
        ("'a'", "'b'"),
        ("y=1", "y=2"),
        ("exp", "log"),
        ("5", "6"),
        ("7", "8"),
    ]
    assert len({of(source), *(of(source.replace(*change)) for change in changes)}) == 1 + len(changes)
    assert of(source) == of("\n\nunused = 1\n" + source.replace("size = 0", "size = 1"))


class Everything(kvsplice.Policy):
    def serve(self, cache, request):
        return cache.reuse(request, cache.unchanged(request)).recompute(range(len(request.ids)))


class Downstream(kvsplice.Policy):
    def serve(self, cache, request):
        return cache.reuse(request, [tuple(block) for block in reversed(cache.unchanged(request))])


def test_in_a_log_it_carries_its_own_cache_along(model):
    policies = [Everything, Downstream(), "keep-downstream"]
    rows = kvsplice.run_audit(sliding(TURNS), model, policies=policies, max_tokens=4, progress=False)["answers"]
    of = {
        name: [row for row in rows if row["policy"] == name] for name in ("everything", "downstream", "keep-downstream")
    }
    assert [row | {"policy": ""} for row in of["downstream"]] == [row | {"policy": ""} for row in of["keep-downstream"]]
    assert any(row["stale"] for row in of["downstream"])
    assert not any(row["stale"] or row["differs"] for row in of["everything"])
    assert of["everything"][-1]["reused_tokens"] == 0


HEADER = "import kvsplice\nclass Mine(kvsplice.Policy):\n"
SERVE = HEADER + "    def serve(self, cache, request):\n        "


@pytest.mark.parametrize(
    ("source", "suffix", "complaint"),
    [
        (SERVE + "return 1 / 0", "", "The policy mine raised ZeroDivisionError: division by zero (mine.py, in serve)"),
        (SERVE + "raise SystemExit(0)", "", "raised SystemExit"),
        (SERVE + "cache.reuse(request)", "", "gave a NoneType"),
        (SERVE + "return cache.reuse(request, [(0, 9, 5)])", "", "does not hold the same tokens"),
        (SERVE + "return cache.reuse(request, cache.unchanged(request) * 2)", "", "overlap"),
        (SERVE + "return cache.reuse(request).recompute([True])", "", "True is not a position"),
        (SERVE + "return cache.reuse(request)", ":3", "takes only these values: none"),
        (SERVE + "return cache.reuse(request)\n    size: int", ":big", "size: Input should be a valid integer"),
        (SERVE + "return cache.reuse(request)\n    name = 'prefix'", "", "A built-in policy is called prefix"),
        (SERVE + "return cache.reuse(request)\n    sizes: list = [1]", "", "must be a number, a boolean or one word"),
        (HEADER + "    pass", "", "has no method serve"),
        ("class Mine: pass", "", "has no subclass of kvsplice.Policy"),
        ("def (", "", "SyntaxError"),
    ],
)
def test_a_fault_in_it_stops_the_audit_and_is_named(tiny, tmp_path, no_weights, source, suffix, complaint):
    (tmp_path / "mine.py").write_text(source)
    cases = write_lines(tmp_path / "cases.jsonl", [EDIT, EDIT | {"id": "two"}])
    policy = f"{tmp_path / 'mine.py'}:Mine{suffix}"
    assert complaint in refusal("audit", cases, "--skip-bad", "--policy", policy, *on(tiny("plain"), tmp_path / "run"))


def test_it_may_write_its_own_note_and_is_charged_for_what_it_reads(tiny, tmp_path):
    body = """state = cache.reuse(request, cache.unchanged(request))
        print(state.kv(1, [len(request.ids) - 1])[0].shape)
        return state.with_last_message("Mind the code. " + request.messages[-1]["content"])"""
    (tmp_path / "mine.py").write_text(SERVE + body)
    rows = audit(tiny("plain"), tmp_path, [EDIT], "--policy", f"{tmp_path / 'mine.py'}:Mine,keep-downstream")[1]
    plain, layers = rows["one", "keep-downstream"], len(Oracle(tiny("plain")).model.model.layers)
    assert rows["one", "mine"]["choosing_tokens"] == pytest.approx((plain["tokens"] - plain["reused_tokens"]) / layers)
    shown = as_json("show", tmp_path / "run", "--policy", "mine")["stretches"]
    assert "Mind the code. Well?" in shown[-1]["text"]


def test_its_hash_covers_what_it_imports_and_keeps_to_itself(tmp_path, monkeypatch, model):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_sizes.py").write_text("SIZE = 1")

    class Private(kvsplice.Policy):
        _size: int = 0

        def serve(self, cache, request):
            from own_sizes import SIZE

            return cache.reuse(request, [block.after(SIZE + self._size) for block in cache.unchanged(request)])

    one, other = Private(), Private()
    rule, other._size = one.rule, 5
    with pytest.raises(kvsplice.KvspliceError, match="Two different policies are called private"):
        kvsplice.run_audit([EDIT], model, policies=[one, other])
    assert one.rule == rule
    monkeypatch.setattr("own_sizes.SIZE", 2)
    assert one.rule != rule
