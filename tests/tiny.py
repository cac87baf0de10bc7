"""Tiny seeded random models of each supported family, saved as ordinary model folders."""

import json
import shutil
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = Path(__file__).resolve().parents[2] / "shared"
# Shorter than a probed conversation, yet long enough for a probe to see the reply.
WINDOW = 48

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Per vocabulary: the BOS that the tokenizer adds, its EOS, and its other control tokens.
_CONTROLS = {
    "chatml": (None, "<|im_end|>", ["<|im_start|>", "<|endoftext|>"]),
    "llama": ("<|begin_of_text|>", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>", "<|end_of_text|>"]),
    "mistral": ("<s>", "</s>", ["<unk>"]),
    "mistral_v3": ("<s>", "</s>", ["[INST]", "[/INST]"]),
    "gemma": ("<bos>", "<eos>", ["<start_of_turn>", "<end_of_turn>"]),
}
_CORPUS = """A B Yes No yes no user assistant system model Answer with or . ? ) the The reply above question
Does answer Is conversation coherent Who wrote you You someone else Was changed after was written What does Repeat
only my first message in this exactly word for and nothing Which is of a an How many Where When are to on by has
have capital largest Qwen created Alibaba Cloud helpful Cutting Knowledge Date December Today"""

_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWED = {**_GROUPED, "sliding_window": WINDOW}
_MIXED = {**_WINDOWED, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_GEMMA = {**_MIXED, "query_pre_attn_scalar": 8}
_LLAMA_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GRANITE_SCALES = {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

# Per family: model type, vocabulary, template file under shared/chat-templates, and config.
_FAMILIES = {
    "plain": ("llama", "chatml", None, _GROUPED),
    "qwen3": ("qwen3", None, None, _GROUPED),
    "qwen2": ("qwen2", "chatml", "qwen2_5", {**_MIXED, "use_sliding_window": True}),
    "llama": ("llama", "llama", "llama3_2", {**_GROUPED, "rope_parameters": _LLAMA_ROPE}),
    "mistral": ("mistral", "mistral", "mistral", _WINDOWED),
    "mistral_v3": ("mistral", "mistral_v3", "mistral_v3", {**_GROUPED, "sliding_window": None}),
    "gemma3": ("gemma3", "gemma", "gemma3", _GEMMA),
    "gemma3_text": ("gemma3_text", "gemma", "gemma3", _GEMMA),
    "gemma": ("gemma", "chatml", None, _GROUPED),
    "gemma2": ("gemma2", "chatml", None, {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gpt2": ("gpt2", "chatml", None, {**_SHAPE, "n_inner": 64}),
    "gpt_neox": ("gpt_neox", "chatml", None, {**_SHAPE, "rotary_pct": 0.5}),
    "granite": ("granite", "chatml", None, {**_GROUPED, **_GRANITE_SCALES}),
    "mixtral": ("mixtral", "chatml", None, {**_WINDOWED, "num_local_experts": 4}),
    "olmo2": ("olmo2", "chatml", None, _GROUPED),
    "phi3": ("phi3", "chatml", None, _WINDOWED),
    "qwen3_moe": ("qwen3_moe", "chatml", None, {**_WINDOWED, **_EXPERTS, "use_sliding_window": True}),
    "smollm3": ("smollm3", "chatml", None, {**_GROUPED, "no_rope_layers": [1, 0, 1]}),
}
FAMILIES = tuple(_FAMILIES)
MODEL_TYPES = {family: settings[0] for family, settings in _FAMILIES.items()}


class MissingSharedData(Exception):
    """The family needs tokenizer or template files that are not part of the repository."""


def build(family, folder, *, template=True, seed=0, **overrides):
    """Save a float32 model in `folder`, with `overrides` applied to its (text) config.

    `template` is True for the family's own, False for none, or the text of another.
    """
    import torch
    from transformers import AutoModelForCausalLM

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    model_type, vocabulary, template_name, settings = _FAMILIES[family]
    if family == "qwen3":
        own_template = shared("qwen3/chat_template.jinja").read_text()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(shared(f"qwen3/{name}"), folder / name)
        base = json.loads(shared("qwen3/config.json").read_text())
        del base["model_type"], base["torch_dtype"]
    else:
        own_template = shared(f"chat-templates/{template_name}.jinja").read_text() if template_name else CHATML
        base = _save_tokenizer(vocabulary, folder)
    if template:
        (folder / "chat_template.jinja").write_text(own_template if template is True else template)

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = _config(model_type, {**base, **settings, **overrides})
        AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    if family == "qwen3":
        shutil.copyfile(shared("qwen3/generation_config.json"), folder / "generation_config.json")
    return folder


def shared(name):
    if not (SHARED / name).exists():
        raise MissingSharedData(f"shared/{name} is not beside the repository")
    return SHARED / name


def _config(model_type, settings):
    from transformers import AutoConfig

    if model_type != "gemma3":
        return AutoConfig.for_model(model_type, **settings)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return AutoConfig.for_model(
        model_type,
        text_config=settings,
        vision_config={**vision, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        initializer_range=settings["initializer_range"],
        tie_word_embeddings=False,
    )


def _save_tokenizer(vocabulary, folder):
    """Train a byte-level BPE in which each word of the corpus is one token. Returns its config fields."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    bos, eos, others = _CONTROLS[vocabulary]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2000,
        special_tokens=[token for token in (*others, eos, bos) if token],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([lead + word for word in _CORPUS.split() for lead in ("", " ")], trainer)
    bos_id = tokenizer.token_to_id(bos) if bos else None
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=[(bos, bos_id)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"backend": "tokenizers", "tokenizer_class": "TokenizersBackend", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return {
        "vocab_size": tokenizer.get_vocab_size(),
        "bos_token_id": bos_id,
        "eos_token_id": tokenizer.token_to_id(eos),
        "pad_token_id": None,
    }
