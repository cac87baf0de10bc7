"""Converts a checkpoint to a float32 GGUF file, which conda-forge's llama.cpp has no script for."""

import json
import sys
from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    "lfm2": gguf.MODEL_ARCH.LFM2,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
}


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
        module, _, kind = name.replace("dt_bias", "dt_proj.bias").rpartition(".")
        stored = names[name] if kind == "A_log" else f"{names[module]}.{kind}"
        writer.add_tensor(stored, _as_stored(name, weight.detach(), model.config).numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return draft.replace(target)


def _as_stored(name, weight, config):
    if config.model_type in ("llama", "smollm3") and name.endswith(("q_proj.weight", "k_proj.weight")):
        return weight[_rotary_pairs_adjacent(len(weight), config.head_dim)]
    if config.model_type == "qwen3_5_text" and name.endswith("norm.weight") and "linear_attn" not in name:
        return weight + 1
    if name.endswith("A_log"):
        return -weight.exp()
    return weight.squeeze(1) if weight.dim() == 3 else weight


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
    writer.add_head_count(config.num_attention_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "lfm2":
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_head_count_kv([config.num_key_value_heads * (kind != "conv") for kind in config.layer_types])
        writer.add_shortconv_l_cache(config.conv_L_cache)
        return
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count_kv(config.num_key_value_heads)
    if config.model_type == "qwen3_5_text":
        assert config.linear_num_key_heads == config.linear_num_value_heads, "llama.cpp orders shared heads otherwise"
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
        writer.add_rope_dimension_sections([config.head_dim // 8, 0, 0, 0])
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)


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
