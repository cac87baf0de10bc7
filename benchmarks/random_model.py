"""Models with random weights, which are made on their device and never saved."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

import torch
from kvsplice.interventions.backends import devices
from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.engine import Backend
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, TokenizersBackend

from kvsplice import beds
from kvsplice.runner.handle import ModelHandle

QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TOY = {
    "vocab_size": 8192,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
}
_START, _END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class RandomHandle(ModelHandle):
    """The model of a config and a tokenizer. Its weights are drawn where a checkpoint's would be loaded."""

    may_change = True

    def _local(self) -> Backend:
        device, cap, architecture = self._device, self.options.cap, self.checkpoint.architecture
        free = devices.free_bytes(device)
        if cap:
            devices.enforce_cap(device, cap)
        torch.manual_seed(0)
        with torch.device(device):
            module = AutoModelForCausalLM.from_config(
                copy.deepcopy(self.checkpoint.config), dtype=self.dtype, attn_implementation=architecture.attention
            )
        spare = devices.spare_bytes(device, min(free, cap or free), module.get_memory_footprint())
        return LocalBackend(module.eval(), self.dtype, device, spare, 0 if architecture.mixers else architecture.layers)


def save_qwen3(shape: dict[str, Any], folder: Path) -> None:
    """A config of Qwen3's architecture, and a tokenizer that needs no download."""
    tokenizer = _tokenizer(shape["vocab_size"])
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model("qwen3", eos_token_id=tokenizer.eos_token_id, **shape).save_pretrained(folder)


def _tokenizer(size: int) -> Any:
    """Trained on the beds' own files, so that their words are single tokens, as they mostly are for a real model."""
    folder = Path(beds.__file__).parent
    files = sorted([*folder.rglob("*.py"), *folder.rglob("*.csv")])
    texts = [line for path in files for line in path.read_text(encoding="utf-8").replace(",", ",\n").splitlines()]
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer, trained.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(
        texts,
        trainers.BpeTrainer(
            vocab_size=size, special_tokens=[_START, _END], initial_alphabet=alphabet, show_progress=False
        ),
    )
    # A random model writes any token, so each needs a text.
    saved = json.loads(trained.to_str())
    saved["model"]["vocab"] |= {f"<{number}>": number for number in range(trained.get_vocab_size(), size)}
    return TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(json.dumps(saved)), eos_token=_END, chat_template=_CHATML
    )
