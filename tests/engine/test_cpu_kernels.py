"""The CPU's products against float64 and plain arithmetic, and the work that is skipped against the oracle."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kvsplice.interventions.backends import cpu_kernels
from kvsplice.interventions.backends.cpu_kernels import NativeProducts, WidenedProducts
from kvsplice.interventions.backends.packed_weights import pack_weights
from kvsplice.interventions.states import State
from torch.nn import functional

from tests.engine.bench import close
from tests.oracle import Past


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


@pytest.mark.parametrize("masks", [1, 11])
def test_a_decoding_batch_gives_the_bits_of_widening_it_whole(masks):
    generator = torch.Generator().manual_seed(masks)
    query, key, value = (torch.randn(11, 2, rows, 8, generator=generator).bfloat16() for rows in (4, 30, 30))
    mask = torch.randn(masks, 1, 1, 30, generator=generator).bfloat16()
    with WidenedProducts():
        ours = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=0.7)
    whole = functional.scaled_dot_product_attention(*(x.float() for x in (query, key, value, mask)), scale=0.7)
    assert torch.equal(ours, whole.bfloat16())


@pytest.mark.parametrize("tokens", [0, 1, 5, 30, 70])
@pytest.mark.parametrize("biased", [False, True])
def test_a_large_float32_layer_is_the_exact_product(tokens, biased, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_onednn_pays", torch.backends.mkldnn.is_available)
    generator = torch.Generator().manual_seed(tokens)
    x, weight, bias = (torch.randn(s, generator=generator) for s in ((2, tokens, 256), (600, 128), (600,)))
    x = x[:1, :, ::2]
    with NativeProducts():
        ours = functional.linear(x, weight, bias if biased else None)
    exact = functional.linear(x.double(), weight.double(), bias.double() if biased else None)
    torch.testing.assert_close(ours.double(), exact, rtol=0, atol=1e-4)


@pytest.mark.parametrize("mask_heads", [1, 4])
@pytest.mark.parametrize("blind_row", [False, True])
def test_leaving_out_unseen_columns_changes_nothing(mask_heads, blind_row):
    generator = torch.Generator().manual_seed(mask_heads)
    query, key, value = (torch.randn(1, 4, *s, generator=generator) for s in ((130, 8), (400, 8), (400, 6)))
    mask, closed = torch.empty(1, mask_heads, 130, 400), torch.finfo(torch.float32).min
    products = NativeProducts()
    # The same tensor holds another mask the second time.
    for _ in range(2):
        mask.normal_(generator=generator).masked_fill_(torch.rand(mask.shape, generator=generator) > 0.003, closed)
        mask[..., 7] = 0
        if blind_row:
            mask[:, :, 60] = closed
        with products:
            ours = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=0.7)
        torch.testing.assert_close(ours, (0.7 * query @ key.mT + mask).softmax(-1) @ value)


def test_the_last_mlp_runs_only_where_logits_are_read(bench):
    model, state, rows = bench(), State(tuple(range(10, 30))), []
    with model.backend.module.model.layers[-1].mlp.up_proj.register_forward_hook(
        lambda _, __, output: rows.append(output.shape[1])
    ):
        [scores] = model.read(state)
    assert rows[-1] == 1
    assert scores == close(model.expected(model.oracle.extend(Past(), state.ids)))


def test_an_mlp_is_not_skipped_while_layers_remain_to_be_cached(bench, monkeypatch):
    model, state = bench(), State(tuple(range(10, 30)))
    monkeypatch.setattr(model.backend, "_last_mlp", model.backend.module.model.layers[0].mlp)
    assert model.read(state) == [close(model.expected(model.oracle.extend(Past(), state.ids)))]


@pytest.mark.parametrize("products", [cpu_kernels.NativeProducts, cpu_kernels.WidenedProducts])
def test_without_the_private_operator_torchs_own_multiplies(monkeypatch, products):
    tokens, weight = torch.randn(20, 256), torch.randn(512, 256)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(cpu_kernels, "_onednn_pays", cpu_kernels._onednn_pays.__wrapped__)
    with products():
        found = torch.nn.functional.linear(tokens, weight)
    torch.testing.assert_close(found, tokens @ weight.T, atol=1e-3, rtol=0)


@pytest.mark.skipif(not cpu_kernels.uses_onednn("bfloat16"), reason="this processor does not multiply bfloat16")
@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_weight_gives_the_exact_product_rounded_once(tokens, dtype):
    torch.manual_seed(tokens)
    layer, x = (
        torch.nn.Linear(128, 600, dtype=dtype).requires_grad_(False),
        torch.randn(2, tokens, 256).to(dtype)[..., ::2],
    )
    exact = functional.linear(x.double(), layer.weight.double(), layer.bias.double())
    packed = pack_weights(layer)
    layer.weight.zero_()
    with NativeProducts(packed):
        ours = layer(x)
    torch.testing.assert_close(ours.double(), exact, rtol=2**-8 if dtype == torch.bfloat16 else 0, atol=1e-4)


def test_another_thread_keeps_torchs_own_products():
    layer, x = torch.nn.Linear(256, 512), torch.randn(3, 256)
    with WidenedProducts(), ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: layer(x).grad_fn.name()).result() == "AddmmBackward0"
    assert functional.linear is torch._C._nn.linear
