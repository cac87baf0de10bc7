"""A model with one K/V head is right under a fault of torch's CUDA attention, which is imitated on a CPU."""

import pytest
import torch
from kvsplice.interventions.queries import Generate, Score
from kvsplice.interventions.states import State

from tests.engine.bench import Bench, close
from tests.engine.sandbox import Socket


@pytest.fixture(scope="module")
def model(tiny):
    return Bench(tiny("plain", num_key_value_heads=1))


@pytest.fixture
def faulty_attention(monkeypatch):
    """Where keys are broadcast over the heads, the last of 32n + 1 rows gets the first row's mask."""
    attend, shared_keys = torch.nn.functional.scaled_dot_product_attention, []

    def faulty(query, key, value, attn_mask=None, *rest, **options):
        shared_keys.append(key.stride(1) == 0 or key.shape[1] == 1)
        if attn_mask is not None and shared_keys[-1] and query.shape[2] % 32 == 1 and not query.is_cuda:
            attn_mask = attn_mask.clone()
            attn_mask[:, :, -1] = attn_mask[:, :, 0]
        return attend(query, key, value, attn_mask, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", faulty)
    yield
    assert any(shared_keys)


@pytest.mark.usefixtures("faulty_attention")
@pytest.mark.parametrize("length", [33, 65, 97, 129])
def test_no_pass_has_the_faulty_length(model, length):
    ids = tuple(range(10, 10 + length))
    (found,) = model.engine().run([Score(State(ids), tuple((token,) for token in model.candidates))])
    assert found == close(model.expected(model.oracle.prefill(ids)))


@pytest.mark.usefixtures("faulty_attention")
def test_nor_has_the_check_of_a_draft(model):
    query = Generate(State(tuple(range(10, 20))), 33, ())
    assert Socket(model.checkpoint, "float32").engine.run([query]) == model.engine().run([query])


@pytest.mark.usefixtures("faulty_attention")
def test_nor_has_a_pass_of_foreseen_answers(model):
    ids = tuple(range(10, 20))
    [text] = model.engine().run([Generate(State(ids), 40, ())])
    assert model.engine().run([Generate(State(ids), 40, (), draft=text.ids[:33])]) == [text]
