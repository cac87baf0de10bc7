"""The CPU's gated delta rule against transformers' own, token by token."""

import pytest
import torch
from kvsplice.interventions.backends.delta_rule import defining_delta_rule, faster_delta_rule
from kvsplice.interventions.private import DELTA_SCAN, DELTA_STEP
from transformers.models.qwen3_5 import modeling_qwen3_5 as home

OPTIONS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "tokens"), [(DELTA_STEP, 1), *((DELTA_SCAN, n) for n in (1, 7, 64, 65, 131))])
@torch.inference_mode()
def test_outputs_and_states_are_transformers_own(name, tokens, dtype):
    generator = torch.Generator().manual_seed(tokens)

    def drawn(*shape):
        return torch.randn(9, *shape, generator=generator)

    vectors = [drawn(tokens, *shape).to(dtype) for shape in ((2, 8), (2, 8), (4, 6))]
    gates, state = {"g": -drawn(tokens, 4).abs() / 8, "beta": drawn(tokens, 4).sigmoid().to(dtype)}, drawn(4, 8, 6)
    output, final = getattr(home, DELTA_STEP)(*vectors, **gates, initial_state=state, **OPTIONS)
    with faster_delta_rule([home]):
        ours = getattr(home, name)(*vectors, **gates, initial_state=state.clone(), **OPTIONS)
    torch.testing.assert_close(ours[0], output)
    torch.testing.assert_close(ours[1], final)


def test_transformers_gets_its_functions_back_after_a_failure(hybrid):
    homes, before = defining_delta_rule(hybrid().backend.module), dict(vars(home))
    assert homes == [home]
    with pytest.raises(ZeroDivisionError), faster_delta_rule(homes):
        raise ZeroDivisionError
    assert vars(home) == before
