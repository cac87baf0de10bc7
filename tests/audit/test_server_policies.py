"""The policies of real servers, against their rules walked token by token and against a plain-transformers splice."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvsplice.policies.passages import MIN_PASSAGE, llama_cpp_reuse, moved_passages
from tests.audit.conversations import audit, case, chat
from tests.audit.test_alignment import quick
from tests.audit.test_policies import assert_row
from tests.oracle import Oracle

tokens = st.lists(st.integers(0, 1), min_size=1, max_size=40).map(tuple)


def run_length(cached, prompt, in_cache, in_prompt):
    pairs = [*zip(cached[in_cache:], prompt[in_prompt:], strict=False), (0, 1)]
    return next(count for count, (ours, theirs) in enumerate(pairs) if ours != theirs)


def walk_like_the_server(cached, prompt, least):
    """For each reused token of the prompt, where it stood in the cache."""
    sources = list(range(run_length(cached, prompt, 0, 0)))
    cursor = len(sources)
    while least and cursor < len(cached) and len(sources) < len(prompt):
        length = run_length(cached, prompt, cursor, len(sources))
        if length >= least:
            sources += range(cursor, cursor + length)
        cursor += length if length >= least else 1
    return sources[: len(prompt) - 1]


@quick
@given(tokens, tokens, st.integers(0, 5))
def test_llama_cpp_reuses_what_its_two_cursors_find(cached, prompt, least):
    prefix = range(min(run_length(cached, prompt, 0, 0), len(prompt) - 1))
    moved = [index for b in llama_cpp_reuse(cached, prompt, least) for index in range(b.cached, b.cached_end)]
    assert [*prefix, *moved] == walk_like_the_server(cached, prompt, least)


@quick
@given(tokens, tokens)
def test_each_passage_is_the_longest_match_where_it_starts(cached, prompt):
    expected, position = [], run_length(cached, prompt, 0, 0)
    while position < len(prompt):
        lengths = [run_length(cached, prompt, start, position) for start in range(len(cached))]
        if max(lengths) >= MIN_PASSAGE:
            expected.append((lengths.index(max(lengths)), position, max(lengths)))
        position += max(lengths) if max(lengths) >= MIN_PASSAGE else 1
    assert moved_passages(cached, prompt, frozenset()) == expected


def test_a_templates_markup_is_no_passage():
    header = tuple(range(10, 20))
    assert moved_passages((1, *header), (2, *header), frozenset(header)) == []


def token_ids(oracle, messages, *, prompt):
    return oracle.encode(oracle.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt))


@pytest.mark.parametrize("moved_keys", ["rotate", "keep"])
def test_llama_cpp_and_prefix_match_the_oracle(tiny, tmp_path, moved_keys):
    old = chat("Pin 4417.", "Saved.", "My tent is blue.", "Good.", "Zip is 90.", "Fine.", "I row daily.", "Well done.")
    new = [*old[2:4], *old[6:], *chat("Which pin?")]
    reworded = [*chat("Pin 8852."), *old[1:], *chat("Which pin?")]
    cases = [case(old, new), case(old, reworded, id="reworded")]
    _, rows = audit(tiny("plain"), tmp_path, cases, "--policy", "prefix,llama.cpp:8", "--moved-keys", moved_keys)
    oracle = Oracle(tiny("plain"))
    cached, visible = token_ids(oracle, old, prompt=False), token_ids(oracle, new, prompt=True)
    sources, prefix = walk_like_the_server(cached, visible, 8), run_length(cached, visible, 0, 0)
    spans = [(position, 1, cached, source) for position, source in enumerate(sources)][prefix:]

    row, reference = rows["one", "llama.cpp:8"], oracle.prefill(visible)
    assert_row(oracle, row, oracle.spliced(visible, spans), reference)
    assert (len(row["stale"]), row["reused_tokens"], row["kl"] > 1e-3) == (2, len(sources), True)
    assert_row(oracle, rows["one", "prefix"], reference, reference)
    assert (rows["one", "prefix"]["reused_tokens"], rows["reworded", "llama.cpp:8"]["stale"]) == (prefix, [])


@pytest.mark.parametrize("recomputed", [0, 3])
def test_chunks_match_the_oracle_when_passages_swap(tiny, tmp_path, recomputed):
    kiln, ferry = "1) Kilns fire clay at dusk;", "2) Ferries leave on Sunday!"
    old, new = chat(f"{kiln}{ferry}#"), chat(f"{ferry}{kiln}?")
    _, rows = audit(tiny("plain"), tmp_path, [case(old, new)], "--policy", f"chunks:{recomputed}")
    oracle = Oracle(tiny("plain"))
    cached, visible = token_ids(oracle, old, prompt=False), token_ids(oracle, new, prompt=True)
    first = len(oracle.encode("<|im_start|>user\n")) + recomputed
    of_kiln, of_ferry = len(oracle.encode(kiln)), len(oracle.encode(ferry))
    spans = [
        (first, of_ferry - recomputed, cached, first + of_kiln),
        (first + of_ferry, of_kiln - recomputed, cached, first),
    ]
    row = rows["one", f"chunks:{recomputed}"]
    assert row["stale"] == [[start, start + length] for start, length, _, _ in spans]
    assert_row(oracle, row, oracle.spliced(visible, spans), oracle.prefill(visible))
