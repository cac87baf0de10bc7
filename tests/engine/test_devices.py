"""On one simulated GPU, on two, and on two behind a simulated sandbox, the answers are the CPU's."""

import nnsight
import pytest
import torch
from kvsplice.interventions import splice
from kvsplice.interventions.backends.root import traced_as_a_whole
from kvsplice.interventions.execution import interpreter, speculation
from kvsplice.interventions.queries import CacheDistance, Closing, Divergence, Generate
from kvsplice.interventions.states import Part, Span, State, with_stale_reply
from transformers import AutoModelForCausalLM

from tests.cli import invoke, lines, measurements, on, write_lines
from tests.engine.bench import slow
from tests.engine.devices import FIRST, PretendGpus, sandbox, spread

SETUPS = {"one": (1, False), "two": (2, False), "one-sandboxed": (1, True), "two-sandboxed": (2, True)}


@pytest.fixture
def move_to(monkeypatch):
    """`move_to(folder, setup)` runs all later jobs on a copy of that model, on pretend GPUs."""

    def move(folder, setup, attention="sdpa"):
        gpus, sandboxed = SETUPS[setup]
        module = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention).requires_grad_(False)
        spread(module, gpus)
        model, mode, execute = (
            nnsight.NNsight(sandbox(module) if sandboxed else module),
            PretendGpus(),
            interpreter.execute,
        )

        def on_gpus(_, job, *options):
            with mode:
                return execute(model if sandboxed or job["mixers"] else traced_as_a_whole(module), job)

        monkeypatch.setattr(interpreter, "execute", on_gpus)
        return mode

    return move


def every_query(model):
    opening, edited, reply, turn = model.conversation()
    stale = with_stale_reply(edited, opening, reply).then(turn)
    moved = with_stale_reply(edited[:-3], opening, reply).then(turn)
    partial = stale.overlaid(
        Span(len(edited), 4, State(turn), 0, Part(layers=model.architecture.kv_layers[::2], heads=(1,), values=False))
    )
    return [
        *map(model.score, (stale, moved, partial)),
        Divergence(moved, State(moved.ids)),
        CacheDistance(stale, State(stale.ids), stale.spans[0].indices),
        # The first row stops at once, so the last moves into its place.
        Generate(moved, 4, tuple(range(model.architecture.vocabulary))),
        Generate(stale, 4, ()),
        Generate(partial, 2, (), Closing((5,), (5,), model.candidates)),
    ]


def test_the_simulation_enforces_placement():
    with PretendGpus():
        first, second = torch.ones(2, device=FIRST), torch.ones(2).to("cuda:1")
        assert (first[torch.tensor([0])] * torch.tensor(2)).device == FIRST
        for mistake in (lambda: first + second, lambda: first + torch.ones(2), lambda: second[first.long()]):
            with pytest.raises(RuntimeError, match="same device"):
                mistake()


@pytest.mark.parametrize(
    ("family", "setup"),
    [
        *(("plain", setup) for setup in SETUPS),
        *(slow("gemma2", setup) for setup in SETUPS),
        ("qwen3_5_text", "two"),
        *(slow(family, setup) for family in ("falcon_h1", "lfm2") for setup in ("one", "two")),
        slow("qwen3_5_text", "one-sandboxed"),
    ],
)
def test_scoring_decoding_and_every_kind_of_span(bench, move_to, family, setup):
    model = bench(family)
    queries = every_query(model)
    expected = model.engine().run(queries)
    mode = move_to(model.checkpoint.name, setup, model.architecture.attention)
    answers = model.engine().run(queries)
    assert answers[:5] == [pytest.approx(answer, abs=1e-5) for answer in expected[:5]]
    assert [answer.ids for answer in answers[5:]] == [answer.ids for answer in expected[5:]]
    assert answers[-1].log_probs == pytest.approx(expected[-1].log_probs, abs=1e-5)
    # Ids, positions and angles are uploaded, and never a mask.
    assert max(map(len, mode.uploads)) == 2


@pytest.mark.parametrize("caller", [splice, speculation])
def test_behind_a_sandbox_the_cache_has_to_follow_the_pass(bench, move_to, monkeypatch, caller):
    model = bench()
    move_to(model.checkpoint.name, "two-sandboxed")
    monkeypatch.setattr(caller, "movable_tensors", lambda cache: None)
    with pytest.raises(RuntimeError, match="same device in cat"):
        model.engine().run(every_query(model))


def test_a_hybrid_on_several_gpus_behind_a_sandbox_is_refused(bench, move_to):
    model = bench("qwen3_5_text")
    move_to(model.checkpoint.name, "two-sandboxed")
    with pytest.raises(Exception, match="a sandbox cannot reach the recurrent layers"):
        model.engine().run(every_query(model))


def numbers(value):
    """A JSON value whose floats compare approximately."""
    if isinstance(value, dict):
        return {key: numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(numbers, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def conversation(question):
    turns = [("user", question), ("assistant", "The capital is Lima."), ("user", "What was my first message?")]
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize("setup", [slow("one"), "two", slow("two-sandboxed")])
def test_a_sweep_and_an_audit(tiny, move_to, setup, tmp_path):
    case = {
        "id": "shorter",
        "cached": conversation("What is the capital of Peru, if you have the answer?"),
        "visible": conversation("What is the capital of Chad?"),
    }
    cases = write_lines(tmp_path / "cases.jsonl", [case])

    def run(out):
        invoke("sweep", "--items", 2, "--over", "layers", "--over", "heads", "--widths", 1, *on(tiny("plain"), out))
        invoke("audit", cases, "--max-tokens", 3, *on(tiny("plain"), out))
        return measurements(out), lines(out / "audit.jsonl")

    expected = run(tmp_path / "cpu")
    mode = move_to(tiny("plain"), setup)
    assert list(run(tmp_path / "gpus")) == numbers(list(expected))
    assert mode.uploads
