from itertools import combinations, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from kvsplice.conversation.alignment import MIN_RUN, TokenBlock, gaps, joined, match_tokens, pair_identical, pair_turns

quick = settings(derandomize=True, max_examples=200, deadline=None, database=None)
tokens = st.lists(st.integers(0, 2), max_size=30).map(tuple)


def align(cached_turns, visible_turns):
    def flat(turns):
        ends = [sum(map(len, turns[:count])) for count in range(len(turns) + 1)]
        return sum(turns, ()), [range(start, end) for start, end in pairwise(ends)]

    (cached, ours), (visible, theirs) = flat(cached_turns), flat(visible_turns)
    return (
        cached,
        visible,
        joined([block for pair in pair_turns(cached, visible, ours, theirs) for block in pair.blocks]),
    )


@quick
@given(st.lists(tokens, max_size=4), st.lists(tokens, max_size=4))
def test_blocks_match_keep_their_order_and_with_the_gaps_cover_both_sides(cached_turns, visible_turns):
    cached, visible, blocks = align(cached_turns, visible_turns)
    assert all(cached[b.cached : b.cached_end] == visible[b.visible : b.visible_end] for b in blocks)
    assert all(a.cached_end <= b.cached and a.visible_end <= b.visible for a, b in pairwise(blocks))
    edits, matched = list(gaps(blocks, len(cached), len(visible))), sum(block.length for block in blocks)
    assert [matched + sum(len(edit[side]) for edit in edits) for side in (0, 1)] == [len(cached), len(visible)]


@quick
@given(st.lists(st.tuples(st.integers(MIN_RUN, 9), st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=6))
def test_several_edits_of_unequal_length_are_found_exactly(stretches):
    cached, visible, expected, fresh = [], [], [], iter(range(1000))
    for kept, removed, added in stretches:
        expected.append(TokenBlock(len(cached), len(visible), kept))
        shared = [next(fresh) for _ in range(kept)]
        cached += shared + [next(fresh) for _ in range(removed)]
        visible += shared + [next(fresh) for _ in range(added)]
    assert match_tokens(tuple(cached), tuple(visible)) == joined(expected)


def test_a_chance_match_inside_an_edit_is_not_stale():
    assert match_tokens((1, 2, 7, 3, 9), (1, 4, 7, 5, 6, 9)) == [TokenBlock(0, 0, 1), TokenBlock(4, 5, 1)]


def test_a_deleted_turn_does_not_lend_its_header():
    first, removed, last = (0, 11, 12, 1), (0, 21, 22, 23, 1), (0, 31, 32, 1)
    assert align([first, removed, last], [first, last])[2] == [TokenBlock(0, 0, 4), TokenBlock(9, 4, 4)]


@quick
@given(st.lists(st.integers(1, 4), max_size=7), st.lists(st.integers(1, 4), max_size=7))
def test_identical_items_are_paired_for_the_greatest_weight(ours, theirs):
    def subsequences(items):
        return {picked for size in range(len(items) + 1) for picked in combinations(items, size)}

    pairs = pair_identical(ours, theirs, ours.__getitem__)
    assert all(ours[i] == theirs[j] for i, j in pairs)
    assert all(a[0] < b[0] and a[1] < b[1] for a, b in pairwise(pairs))
    assert sum(ours[i] for i, _ in pairs) == max(map(sum, subsequences(ours) & subsequences(theirs)))


def test_a_long_conversation_of_alike_replies_keeps_every_turn_around_several_deletions():
    cached = [turn for index in range(200) for turn in ((0, 10 + index, 1), (2, 3, 4, 1))]
    visible = cached[:40] + cached[100:200] + cached[300:]
    _, kept, blocks = align(cached, visible)
    assert (sum(block.length for block in blocks), len(blocks)) == (len(kept), 3)
