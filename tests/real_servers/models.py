"""Checkpoints for the servers."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.oracle import Oracle
from tests.real_servers.convert import convert
from tests.tiny import SMOL, build

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def smollm2(folder, *, thinking=False):
    """SmolLM2-135M-Instruct in float32.

    With `thinking`, two spare tokens become think tags, and every prompt ends in one. The model reads it as a line
    break, since it says nothing after a token that it was not trained on.
    """
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), AutoTokenizer.from_pretrained(SMOL)
    if thinking:
        tokenizer.chat_template += "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
        embeddings = model.get_input_embeddings().weight.data
        embeddings[tokenizer.convert_tokens_to_ids("<repo_name>")] = 0.9 * embeddings[tokenizer.encode("\n")[0]]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    for path in folder.glob("tokenizer*.json") if thinking else ():
        path.write_text(path.read_text().replace("<repo_name>", "<think>").replace("<reponame>", "</think>"))
    return folder


def adapter(folder, seed):
    """A random LoRA adapter on the values of SmolLM2-135M-Instruct."""
    torch.manual_seed(seed)
    settings = LoraConfig(r=8, lora_alpha=2, target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(SMOL), settings).save_pretrained(folder)
    return folder


def smollm3(folder, rotary):
    return tiny("smollm3", folder, num_hidden_layers=len(rotary), no_rope_layers=rotary)


def hybrid(family, folder):
    """Under ChatML, which every server knows."""
    return tiny(family, folder, real="", **({"linear_num_value_heads": 2} if family == "qwen3_5_text" else {}))


def tiny(family, folder, **settings):
    """A tiny checkpoint and its GGUF file. It writes only ASCII, since llama.cpp fails on invalid UTF-8."""
    checkpoint = build(family, folder / f"tiny-{family}", **settings)
    oracle = Oracle(checkpoint)
    others = [token for token in range(len(oracle.tokenizer)) if not oracle.tokenizer.decode([token]).isascii()]
    oracle.model.lm_head.weight.data[others] = 0
    oracle.model.save_pretrained(checkpoint)
    return checkpoint, convert(checkpoint, folder / f"{family}.gguf")
