"""In a log, each request meets the cache that the same policy left after the one before."""

import pytest
from rapidfuzz.distance import Prefix

from tests.audit.conversations import audit, chat
from tests.audit.test_policies import assert_row
from tests.oracle import Oracle, Past

TURNS = [text for mark in "123456" for text in (f"{mark} is of a capital{mark}", f"{mark} Yes, the largest{mark}")]


def sliding(turns, name="r"):
    """Each request keeps the last two exchanges."""
    ends = range(1, len(turns), 2)
    return [{"id": f"{name}{end // 2}", "messages": chat(*turns[max(0, end - 5) : end])} for end in ends]


@pytest.mark.parametrize("batch", [32, 2])
def test_every_request_matches_a_cache_that_is_carried_along_by_hand(tiny, tmp_path, monkeypatch, batch):
    monkeypatch.setattr("kvsplice.audit.task._BATCH_CASES", batch)
    options = ("--policy", "keep-all,keep-downstream", "--moved-keys", "keep")
    rows, oracle = audit(tiny("plain"), tmp_path, sliding(TURNS), *options)[1], Oracle(tiny("plain"))
    past = oracle.prefill(oracle.encode(oracle.render(TURNS[0])))
    for end in range(3, len(TURNS), 2):
        held = oracle.extend(past, oracle.encode(TURNS[end - 2]))
        visible, new = oracle.encode(oracle.render(*TURNS[max(0, end - 5) : end])), oracle.tail(TURNS[end - 1])
        prefix = Prefix.similarity(held.ids, visible)
        moved = len(visible) - len(new) - prefix
        kept = oracle.append(oracle.append(Past(), held, 0, prefix), held, len(held.ids) - moved, moved)
        past, reference = oracle.extend(kept, new), oracle.prefill(visible)
        assert past.ids == visible
        assert_row(oracle, rows[f"r{end // 2}", "keep-downstream"], past, reference)
        never_dropped = oracle.prefill(oracle.encode(oracle.render(*TURNS[:end])))
        assert_row(oracle, rows[f"r{end // 2}", "keep-all"], never_dropped, reference)


def test_a_turn_that_left_long_ago_still_tells_two_logs_apart(tiny, tmp_path):
    log = [*sliding(TURNS), *sliding(["Who wrote this reply? " * 9, *TURNS[1:]], "other")]
    summary, rows = audit(tiny("plain"), tmp_path, log, "--policy", "llama.cpp:4")
    assert abs(rows["r4", "llama.cpp:4"]["kl"] - rows["other4", "llama.cpp:4"]["kl"]) > 1e-3
    assert rows["r4", "recompute"]["text"] == rows["other4", "recompute"]["text"]
    assert summary["policies"]["llama.cpp:4"]["risk"]["exact_lo"] < 0.2


def test_a_log_that_has_grown_goes_on_from_the_stale_cache(tiny, tmp_path):
    (tmp_path / "parts").mkdir()
    whole = audit(tiny("plain"), tmp_path, sliding(TURNS), "--policy", "llama.cpp:4")
    audit(tiny("plain"), tmp_path / "parts", sliding(TURNS)[:5], "--policy", "llama.cpp:4")
    parts = audit(tiny("plain"), tmp_path / "parts", sliding(TURNS), "--policy", "llama.cpp:4")
    assert [parts[1][key]["kl"] for key in whole[1]] == pytest.approx(
        [row["kl"] for row in whole[1].values()], abs=1e-4
    )
    risk = whole[0]["policies"]["llama.cpp:4"]["risk"]
    assert (risk["n"], risk["exact_hi"]) == (3, None)
