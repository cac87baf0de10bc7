"""K/V that stay in the bank between jobs: what they save, that they change no answer, and how much they hold."""

import random
from itertools import pairwise

import pytest
import torch
from kvsplice.interventions.errors import JobTooLarge
from kvsplice.interventions.limits import slot_bytes
from kvsplice.interventions.queries import CacheRead, Generate
from kvsplice.interventions.states import Part, Span, State, with_stale_reply
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsplice
from tests.engine.bench import VISIBLE, close, gap, slow


@pytest.fixture
def prefilled(monkeypatch):
    """`prefilled(backend)` is a list that gets the steps of each prefill of that backend."""

    def watch(backend):
        steps, execute = [], backend.execute

        def noting(job, *rest):
            steps.extend(step for step in job["steps"] if step["op"] == "prefill")
            return execute(job, *rest)

        monkeypatch.setattr(backend, "execute", noting)
        return steps

    return watch


def count(steps):
    tokens = sum(len(step["ids"]) for step in steps)
    steps.clear()
    return tokens


def test_a_state_is_computed_once_and_shared_with_those_that_go_on_from_it(bench, prefilled):
    model = bench()
    engine, steps = model.engine(), prefilled(model.backend)
    opening, edited, reply, turn = model.conversation()
    stale = with_stale_reply(edited, opening, reply)
    engine.run([model.score(stale.then(turn))], keep=True)
    assert count(steps) > len(opening + reply + turn)
    for added, state in ((3, stale.then((7, 8, 9))), (2, stale.then((*turn, 7, 8))), (0, stale.then(turn))):
        (found,) = engine.run([model.score(state)], keep=True)
        assert (count(steps), found) == (
            added,
            close(model.expected(model.oracle.cell(edited, opening, reply, state.ids[len(stale.ids) :]))),
        )
    engine.forget()
    engine.run([model.score(stale.then(turn))], keep=True)
    assert count(steps) > len(opening + reply + turn)


def random_state(draw, earlier):
    """One that goes on from an earlier state, or takes a span from it, whole or in part."""
    base, ids = draw.choice(earlier), tuple(draw.choices(range(10, 14), k=draw.randint(6, 12)))
    start, length = draw.randrange(len(base.ids) - 3), draw.randint(1, 3)
    spliced = State(ids, (Span(draw.randrange(3), length, base, start),))
    partial = spliced.overlaid(Span(spliced.spans[0].start, length, draw.choice(earlier), 0, Part(layers=(1,))))
    return draw.choice([base.prefix(start + 3).then(ids[:3]), spliced, partial])


@pytest.mark.parametrize("family", ["plain", "qwen3_5_text", slow("gemma2"), slow("lfm2")])
@pytest.mark.parametrize("memory", [2**30, 2**17], ids=["with room", "dropped often"])
def test_kept_or_dropped_the_answers_are_those_of_separate_jobs(bench, family, memory):
    model, draw, states = bench(family), random.Random(family), [State(tuple(range(10, 30)))]
    keeping, layer = model.engine(memory=memory), model.architecture.kv_layers[-1]
    for _ in range(25):
        states.append(state := random_state(draw, states))
        again = draw.choice(states)
        queries = [model.score(state), CacheRead(again, range(1, 3), (layer,)), Generate(again, 4, (), draft=(5, 6, 7))]
        draw.shuffle(queries)
        for query in queries[:2]:
            (found,), (expected,) = keeping.run([query], keep=True), model.engine().run([query])
            if isinstance(query, Generate):
                assert found == expected
            else:
                torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_thousand_states_in_a_loop_stay_within_the_budget(bench):
    model, sizes = bench(), []
    engine = model.engine(memory=2**20)
    for number in range(1000):
        question = tuple(10 + int(digit) for digit in f"{number:03}")
        engine.run([model.score(with_stale_reply((5, *question), (6, *question), (7, 8, 9)).then((4,)))], keep=True)
        sizes.append(sum(tensor.nbytes for layer in engine._kept.bank.values() for tensor in layer.values()))
        assert engine._kept.graph.size < 2**20 // slot_bytes(model.architecture, "float32") + 20
    assert 2**18 < max(sizes) <= 2**19
    assert sum(after < before for before, after in pairwise(sizes)) > 3


@pytest.mark.parametrize("failure", [KeyboardInterrupt, JobTooLarge])
def test_a_job_that_fails_leaves_nothing_half_kept(bench, failure):
    model, state = bench(), State(tuple(range(10, 50)))
    engine, failures = model.engine(pass_tokens=16), [failure("no")]
    engine.run([model.score(state.prefix(5))], keep=True)

    def fail(*_):
        if failures:
            raise failures.pop()

    with model.backend.module.model.layers[-1].register_forward_pre_hook(fail):
        if failure is KeyboardInterrupt:
            with pytest.raises(KeyboardInterrupt):
                engine.run([model.score(state)], keep=True)
        assert engine.run([model.score(state)], keep=True) == [close(model.expected(model.oracle.prefill(state.ids)))]


def test_a_long_branch_is_one_causal_pass_even_after_a_kept_start(bench, prefilled):
    model, state = bench(), State(tuple(10 + index % 50 for index in range(200)))
    engine, steps = model.engine(pass_tokens=32), prefilled(model.backend)
    engine.run([model.score(state.prefix(9))], keep=True)
    masks = []
    with model.backend.module.register_forward_pre_hook(
        lambda _, __, given: masks.append(given.get("attention_mask")), with_kwargs=True
    ):
        found = engine.run([model.score(state)], keep=True)
    assert ([len(step["ids"]) for step in steps], masks) == ([9, 200], [None])
    assert found == [close(model.expected(model.oracle.prefill(state.ids)))]


def test_nothing_is_kept_of_a_model_that_its_user_can_change(tiny):
    network = AutoModelForCausalLM.from_pretrained(tiny("plain"))
    model = kvsplice.load(network, tokenizer=AutoTokenizer.from_pretrained(tiny("plain")))

    def scores():
        return list(model.conversation(["Who is A?", "The first."]).log_probs("Why?", ["Yes", "No"]).values())

    before = scores()
    with network.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 3 * output):
        hooked = scores()
    assert scores() == close(before)
    network.model.layers[0].mlp.down_proj.weight.data *= 3
    assert scores() == close(hooked)
    assert gap(hooked, before) > VISIBLE
