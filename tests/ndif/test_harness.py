"""The harness itself: tests that claim to cover the sandbox rely on the proxy selecting it."""

import torch
from nnsight import TransformersModel
from nnsight.intervention.backends.remote import RemoteBackend
from nnsight.modeling import huggingface
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.ndif.proxy import Proxy
from tests.ndif.server import model_key


def save_tiny_llama(folder):
    words = WordLevel({f"w{i}": i for i in range(16)}, unk_token="w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="w0", eos_token="w2")
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=16, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    llama = LlamaForCausalLM(config)
    llama.save_pretrained(folder)
    return llama, tokenizer


def test_only_the_sandboxed_proxy_selects_the_sandbox(server, tmp_path, monkeypatch):
    folder = str(tmp_path)
    llama, tokenizer = save_tiny_llama(folder)
    # nnsight would ask the Hub for the canonical name of the folder.
    monkeypatch.setitem(huggingface._ID_CACHE, folder, folder)
    model = TransformersModel(folder, task="text-generation", tokenizer=tokenizer)
    assert model.to_model_key() == model_key(folder)
    server.deploy(folder)
    ids = torch.tensor([[3, 4, 5]])

    for sandboxed in (False, True):
        with Proxy(server.url, sandboxed) as proxy:
            backend = RemoteBackend(model_key(folder), host=proxy.url)
            with model.trace(input_ids=ids, backend=backend):
                import sys

                seen = [sys.argv[0], model.lm_head.weight.device.type, model.lm_head.output].save()
        program, device, logits = seen
        assert program.endswith("sandbox/runner.py") == sandboxed
        assert device == ("meta" if sandboxed else "cpu")
        torch.testing.assert_close(logits, llama(ids).logits)
        assert proxy.jobs == 1
        assert min(proxy.bytes_up, proxy.bytes_down) > 0

    server.evict(folder)
