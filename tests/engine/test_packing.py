"""How queries are batched, split and repeated must not change their answers."""

import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import JobTooLarge, KvspliceError
from kvsplice.interventions.queries import Generate
from kvsplice.interventions.states import Part, Span, State, with_stale_reply

from tests.engine.bench import close, slow
from tests.oracle import Past


def workload(model):
    """Scores and generations on states of several lengths that share prefixes and sources."""
    opening, edited, reply, turn = model.conversation()
    states = [
        with_stale_reply(visible, opening, reply[:length]).then(turn[:end])
        for visible, length, end in [(edited, 9, 20), (edited, 9, 3), (edited[:7], 4, 9), (opening, 2, 1)]
    ]
    states.append(State(opening[:1]))
    return [*map(model.score, states), *(Generate(state, 4, ()) for state in states)]


def same(answers):
    return [close(answer) if isinstance(answer, tuple) else answer for answer in answers]


@pytest.mark.parametrize("family", ["plain", "gemma2"])
def test_a_packed_row_equals_the_row_alone(bench, family):
    engine, queries = bench(family).engine(), workload(bench(family))
    assert engine.run(queries) == same([engine.run([query])[0] for query in queries])


def test_one_probe_does_not_change_the_next(bench):
    model = bench()
    opening, edited, reply, turn = model.conversation()
    state = with_stale_reply(edited, opening, reply)
    last = [model.score(state.then(turn)), Generate(state.then(turn), 6, ())]
    earlier = [
        model.score(state.overlaid(Span(len(edited), 4, State(turn), 0, Part(layers=(1,)))).then(turn)),
        Generate(state.then(turn[::-1]), 5, ()),
    ]
    assert model.engine(pass_tokens=16).run(earlier + last)[2:] == same(model.engine().run(last))


def test_a_later_batchs_splice_does_not_reach_an_earlier_batch(bench):
    """Nothing reads the second state's span before it is decoded, and the caps put the two in different batches."""
    model = bench()
    opening, edited, reply, turn = model.conversation()
    queries = [
        Generate(State(turn), 4, ()),
        Generate(with_stale_reply(edited, opening, reply).then(turn[:1]), 5, ()),
    ]
    assert model.engine().run(queries) == [model.engine().run([query])[0] for query in queries]


def test_streamed_groups_keep_their_labels_and_order(bench):
    queries = workload(bench())
    groups = [("a", queries[:3]), ("empty", []), ("b", queries[3:7]), ("c", queries[7:])]
    jobs = list(bench().engine(job_tokens=20).stream(groups))
    assert len(jobs) > 1
    assert [pair for job in jobs for pair in job] == [(name, same(bench().engine().run(qs))) for name, qs in groups]


@pytest.mark.parametrize(
    ("limits", "sizes"),
    [({}, [4, 4, 2]), ({"timed": True}, [1] * 10), ({"job_tokens": 12}, [2] * 5), ({"job_tokens": 10_000}, [10])],
)
def test_a_job_of_long_generations_fills_one_batch_unless_it_is_timed(bench, limits, sizes):
    # Each group encodes 6 tokens, and decodes two rows that alone cost a job's tokens.
    groups = [(n, [Generate(State((n + row, 5, 6, 7)), 40, ()) for row in (10, 30)]) for n in range(10)]
    engine = bench().engine(**{"job_tokens": 40, "decode_rows": 9} | limits)
    assert [len(job) for job in engine.stream(groups)] == sizes


class Cramped:
    """A real backend that runs out of memory on a job with more than `slots` or a pass over `tokens`."""

    def __init__(self, backend, slots, tokens):
        self.backend, self.limits, self.slots, self.tokens, self.refused = backend, backend.limits, slots, tokens, 0

    def execute(self, job, listener):
        if job["slots"] > self.slots or any(len(step.get("ids", ())) > self.tokens for step in job["steps"]):
            self.refused += 1
            raise JobTooLarge("out of memory")
        return self.backend.execute(job)


@pytest.mark.parametrize(("slots", "tokens"), [(75, 1000), (1000, 20)])
def test_halving_after_out_of_memory_gives_the_same_answers(bench, slots, tokens):
    model, queries = bench(), workload(bench())
    backend = Cramped(model.backend, slots, tokens)
    jobs = Engine(model.architecture, backend).stream(enumerate([queries[:4], queries[4:9], queries[9:]]))
    assert [answer for job in jobs for _, answers in job for answer in answers] == same(model.engine().run(queries))
    assert backend.refused


def test_a_query_that_never_fits_is_an_error(bench):
    with pytest.raises(KvspliceError, match="Even a single measurement"):
        Engine(bench().architecture, Cramped(bench().backend, 1, 1)).run(workload(bench()))


def test_memory_is_flat_over_hundreds_of_traces(bench):
    engine, queries = bench().engine(), workload(bench())

    def live_tensors():
        return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())

    engine.run(queries)
    gc.collect()
    before = live_tensors()
    # With the collector off, tensors that only a reference cycle holds count too: a GPU fills before it runs.
    gc.disable()
    try:
        for _ in range(30):
            engine.run(queries)
        assert live_tensors() <= before
    finally:
        gc.enable()


# Few distinct tokens, so that states often share prefixes and sources.
TOKENS = st.lists(st.integers(10, 12), min_size=1, max_size=7).map(tuple)
PARTS = st.builds(
    Part,
    layers=st.lists(st.integers(0, 2), unique=True).map(tuple),
    heads=st.sampled_from([None, (0,), (1,)]),
    keys=st.booleans(),
    values=st.booleans(),
    share=st.sampled_from([1.0, 0.4]),
)


def draw_state(draw, oracle, depth):
    """A random state, and a function from its first position to the oracle's past for it."""
    state, steps = State(()), []
    for _ in range(draw(st.integers(0, 2)) if depth else 0):
        fresh = draw(TOKENS)[draw(st.integers(0, 1)) :]
        state = state.then(fresh)
        # Only fully rotated sources can be moved again by rerunning them at shifted positions.
        rotate = depth < 2 or draw(st.booleans())
        source, source_past = draw_state(draw, oracle, depth - 1)
        source_start = draw(st.integers(0, len(source.ids) - 1))
        ids = source.ids[source_start:][: draw(st.integers(1, 6))]
        whole = Span(len(state.ids), len(ids), source, source_start, rotate=rotate)
        layered = [(whole, source_past)]
        for part in draw(st.lists(PARTS, max_size=2)):
            other, other_past = draw_state(draw, oracle, 0)
            length = min(len(ids), len(other.ids))
            layered.append((Span(whole.start, length, other, len(other.ids) - length, part, rotate), other_past))
        state = State(state.ids + ids, state.spans + tuple(span for span, _ in layered))
        steps.append((fresh, layered))
    last = draw(TOKENS)

    def past_from(first_position):
        past = Past(first_position=first_position)
        for fresh, layered in steps:
            past = oracle.extend(past, fresh)
            for order, (span, source_past) in enumerate(layered):
                source = source_past(first_position + span.start - span.source_start if span.rotate else 0)
                if order == 0:
                    past = oracle.append(past, source, span.source_start, span.length)
                else:
                    part = {name: value for name, value in vars(span.part).items() if name != "recurrent"}
                    past = oracle.overwrite(past, span.start, source, span.source_start, span.length, **part)
        return oracle.extend(past, last)

    return state.then(last), past_from


@pytest.mark.parametrize(
    ("family", "options"),
    [("plain", {}), ("gemma2", {"sliding_window": 5}), slow("llama4", {"attention_chunk_size": 5})],
    ids=str,
)
def test_random_states_match_the_oracle_under_any_limits(bench, family, options):
    model = bench(family, **options)

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(st.data(), st.integers(3, 60), st.integers(1, 4), st.integers(1, 4))
    def check(data, pass_tokens, decode_rows, count):
        queries, expected = [], []
        for _ in range(count):
            state, past_from = draw_state(data.draw, model.oracle, depth=2)
            past, cap = past_from(0), data.draw(st.integers(1, 3))
            stops = tuple(range(0, model.architecture.vocabulary, 4))
            queries += [model.score(state), Generate(state, cap, stops)]
            expected.append((close(model.expected(past)), model.oracle.greedy(past, cap, stops)))
        answers = model.engine(pass_tokens=pass_tokens, decode_rows=decode_rows).run(queries)
        assert [(scores, text.ids) for scores, text in zip(answers[::2], answers[1::2], strict=True)] == expected

    check()


@pytest.mark.parametrize("targets", [1, 2])
def test_a_long_span_takes_over_the_slots_of_a_source_that_is_done_with(bench, targets):
    model = bench(max_position_embeddings=2048)
    reply = tuple(10 + index * index % 47 for index in range(1100))
    openings = [(6, 7), (8, 9, 6)][:targets]
    queries = [model.score(with_stale_reply(opening, (5,), reply).then((4,))) for opening in openings]
    assert Plan(model.architecture, queries).job(model.backend.limits)["slots"] < targets * len(reply) + 10
    expected = [model.expected(model.oracle.cell(opening, (5,), reply, (4,))) for opening in openings]
    assert model.engine().run(queries) == list(map(close, expected))
