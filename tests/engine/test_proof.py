"""The proof admits what the engine gets right, and refuses what it gets wrong."""

from dataclasses import replace

import pytest
import torch
from kvsplice.interventions import splice
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.execution import interpreter, masks, rope
from kvsplice.interventions.models.admission import admit
from kvsplice.interventions.models.proof import trial
from kvsplice.interventions.queries import Generate
from kvsplice.interventions.states import State
from transformers import AutoConfig
from transformers.utils import logging

from tests.engine.bench import TOLERANCE, VISIBLE, close, gap, slow
from tests.tiny import LONGROPE_SWITCH, WINDOWED


@pytest.fixture
def unproved(monkeypatch):
    monkeypatch.setattr(trial, "PROVED", {})


def small(model_type="llama", **settings):
    """The type's default config, as wide as a released model, but with four layers."""
    return AutoConfig.for_model(model_type, num_hidden_layers=4, **settings)


@pytest.mark.parametrize("family", [f if f in ("starcoder2", "llama4") else slow(f) for f in WINDOWED])
def test_a_model_whose_window_the_engine_ignores_is_refused(tiny, family, monkeypatch):
    config = AutoConfig.from_pretrained(tiny(family))
    monkeypatch.setattr(trial, "PROVED", {})
    monkeypatch.setattr(splice, "attention_masks", lambda distance, _, dtype: masks.additive(distance >= 0, dtype))
    with pytest.raises(KvspliceError, match=r"cannot be spliced: .* nats on a text longer than its attention windows"):
        admit(config, family)


def test_a_window_that_the_engine_has_no_mask_for_is_refused():
    config = AutoConfig.for_model("gpt_neo", num_layers=2, attention_types=[[["global", "local"], 1]])
    with pytest.raises(KvspliceError, match="differs from plain transformers"):
        admit(config, "x")


def test_a_splice_that_does_nothing_is_refused(unproved, monkeypatch):
    monkeypatch.setattr(interpreter, "overwrite", lambda run, step: None)
    with pytest.raises(KvspliceError, match="nats on a spliced span"):
        admit(small(), "x")


def test_keys_that_are_moved_wrongly_cost_only_that_capability(unproved, monkeypatch):
    monkeypatch.setattr(rope, "rotated", lambda keys, moves, layout: keys)
    architecture = admit(small(), "x")
    assert architecture.proof.capabilities == ("heads_and_halves",)
    with pytest.raises(KvspliceError, match=r"cannot be moved: .* nats on a span whose keys were moved"):
        architecture.ropes()


@pytest.mark.parametrize("model_type", ["mamba", "mamba2", "rwkv"])
def test_a_model_without_attention_is_refused_as_such(model_type):
    with pytest.raises(KvspliceError, match="has no attention layers"):
        admit(AutoConfig.for_model(model_type), "x")


def test_weights_that_only_a_constructor_sets_are_set():
    assert admit(small("apertus"), "x").moves_keys


def test_a_model_of_another_kind_is_refused():
    with pytest.raises(KvspliceError, match="t5, is not a causal language model"):
        admit(AutoConfig.for_model("t5"), "x")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma4", "gpt_oss", "llama4", "mistral3"])
def test_configs_of_full_size_are_proved(model_type):
    proof = admit(AutoConfig.for_model(model_type), model_type).proof
    assert "moved_keys" in proof.capabilities
    assert max(proof.gaps.values()) < TOLERANCE / 10


def test_the_real_sizes_are_read_and_nothing_is_disturbed(unproved):
    config = small("mistral", quantization_config={"quant_method": "awq", "bits": 4})
    before = config.to_json_string(use_diff=False), torch.get_rng_state().tolist(), logging.get_verbosity()
    architecture = admit(config, "x")
    assert before == (config.to_json_string(use_diff=False), torch.get_rng_state().tolist(), logging.get_verbosity())
    assert (architecture.layers, architecture.kv_heads, architecture.masking["window"]) == (4, 8, 4096)
    assert architecture.parameters == admit(small("mistral"), "x").parameters > 10**9
    assert len(trial.PROVED) == 1


def test_longrope_is_right_up_to_its_switch_and_refused_past_it(bench):
    model = bench("phi3_longrope")
    ids = tuple(range(10, 10 + LONGROPE_SWITCH))
    assert model.read(State(ids), State(ids[:9])) == [
        close(model.expected(model.oracle.prefill(prefix))) for prefix in (ids, ids[:9])
    ]
    for query in (model.score(State((*ids, 5))), Generate(State(ids[:-1]), 3, ())):
        with pytest.raises(KvspliceError, match="holds 256 here, since past that its longrope"):
            model.engine().run([query])


def test_a_model_that_counts_columns_as_positions_gets_narrow_passes(bench):
    model = bench("llama4", floor_scale=32, attn_scale=1.0)
    states = [State(tuple(range(start, start + 31))) for start in (10, 40, 70)]
    expected = [model.expected(model.oracle.prefill(state.ids)) for state in states]
    assert model.read(*states) == list(map(close, expected))
    unlimited = Engine(replace(model.architecture, pass_columns=None), model.backend)
    assert gap(unlimited.run(list(map(model.score, states)))[-1], expected[-1]) > VISIBLE
    with pytest.raises(KvspliceError, match="holds 31 here"):
        model.read(states[0].then((5,)))
