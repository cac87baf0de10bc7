"""Qwen3-8B without its weights: its published config, the vocabulary that `dashscope` ships, and `trl`'s template."""

import json
from functools import cache
from importlib.metadata import distribution

from tests import real_templates

_END_OF_TEXT, _END_OF_TURN = 151_643, 151_645
CONFIG = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000,
    "bos_token_id": _END_OF_TEXT,
    "eos_token_id": _END_OF_TURN,
}
_GENERATION = {"eos_token_id": [_END_OF_TURN, _END_OF_TEXT], "do_sample": True, "temperature": 0.6, "top_k": 20}
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The tokens after the vocabulary, in the order of their ids. Only the first group is marked as special.
_SPECIAL = """<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|>
<|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|>"""
_ADDED = """<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>
<tool_response> </tool_response> <think> </think>"""


def save_tokenizer(folder):
    settings = {"tokenizer_class": "TokenizersBackend", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer.json").write_text(_tokenizer())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_generation_config(folder):
    (folder / "generation_config.json").write_text(json.dumps(_GENERATION))


def save_without_weights(folder):
    from transformers import AutoConfig

    AutoConfig.for_model("qwen3", **CONFIG).save_pretrained(folder)
    save_tokenizer(folder)
    save_generation_config(folder)
    (folder / "chat_template.jinja").write_text(real_templates.template("qwen3"))
    return folder


@cache
def _tokenizer():
    from tokenizers import AddedToken, normalizers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    vocabulary = distribution("dashscope").locate_file("dashscope/resources/qwen.tiktoken")
    tokenizer = TikTokenConverter(str(vocabulary), _SPLIT, extra_special_tokens=_SPECIAL.split()).converted()
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in _ADDED.split()])
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer.to_str()
