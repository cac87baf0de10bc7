"""Converts a SmolLM2 or SmolLM3 checkpoint to a float32 GGUF file, which conda-forge's llama.cpp has no script for."""

import json
import sys
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "smollm3": gguf.MODEL_ARCH.SMOLLM3}


def convert(checkpoint, target):
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    architecture = ARCHITECTURES[model.config.model_type]
    draft = Path(f"{target}.partial")
    draft.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(draft, gguf.MODEL_ARCH_NAMES[architecture])
    _describe_shape(writer, model.config)
    _describe_tokenizer(writer, AutoTokenizer.from_pretrained(checkpoint))

    names = gguf.TensorNameMap(architecture, model.config.num_hidden_layers)
    # named_parameters gives a tied output matrix once, as the embedding, which is how llama.cpp wants it.
    for name, weight in model.named_parameters():
        module, _, kind = name.rpartition(".")
        if module.endswith(("q_proj", "k_proj")):
            weight = weight[_rotary_pairs_adjacent(len(weight), model.config.head_dim)]
        writer.add_tensor(f"{names[module]}.{kind}", weight.detach().numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return draft.replace(target)


def _rotary_pairs_adjacent(rows, head_size):
    """transformers rotates a head's row i with row i + head_size / 2, and llama.cpp rotates neighbours."""
    half = head_size // 2
    return [head + row + side for head in range(0, rows, head_size) for row in range(half) for side in (0, half)]


def _describe_shape(writer, config):
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _describe_tokenizer(writer, tokenizer):
    ids = range(len(tokenizer))
    controls = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if index in controls else gguf.TokenType.NORMAL for index in ids])
    writer.add_token_merges([f"{left} {right}" for left, right in merges])
    writer.add_add_bos_token(False)
    if tokenizer.bos_token_id is not None:
        writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)


if __name__ == "__main__":
    convert(*sys.argv[1:])
