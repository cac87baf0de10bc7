"""Widened half-precision products against float64, and against torch's own."""

import pytest
import torch
from kvsplice.interventions.backends.cpu_kernels import WidenedProducts
from torch.nn import functional


@pytest.mark.parametrize("tokens", [0, 1, 5, 70])
@pytest.mark.parametrize("biased", [False, True])
def test_a_linear_layer_is_the_exact_product_rounded_once(tokens, biased):
    generator = torch.Generator().manual_seed(tokens)
    x, weight, bias = (torch.randn(s, generator=generator).bfloat16() for s in ((1, tokens, 96), (600, 96), (600,)))
    with WidenedProducts():
        ours = functional.linear(x, weight, bias if biased else None)
    exact = functional.linear(x.double(), weight.double(), bias.double() if biased else None)
    assert ours.dtype == torch.bfloat16
    torch.testing.assert_close(ours.double(), exact, rtol=2**-8, atol=1e-5)


def test_attention_keeps_its_mask_and_scale():
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, 9, 8, generator=generator).bfloat16()
    mask = torch.full((9, 9), torch.finfo(torch.bfloat16).min).triu(1).bfloat16()
    with WidenedProducts():
        ours = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=0.7)
    exact = (0.7 * query.double() @ key.double().mT + mask.double()).softmax(-1) @ value.double()
    torch.testing.assert_close(ours.double(), exact, rtol=2**-8, atol=1e-5)
