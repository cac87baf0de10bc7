"""Tiny seeded random models of many architectures, saved as ordinary model folders."""

import contextlib
import copy
import json
import os
from pathlib import Path

from tests import qwen3, real_templates

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Where the engine runs. The oracle stays on the CPU.
DEVICE = os.environ.get("KVSPLICE_TEST_DEVICE", "cpu")
# Shorter than a probed conversation, yet long enough for a probe to see the reply.
WINDOW = 48
LONGROPE_SWITCH = 256

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Three other ways to mark turns: headers after a BOS, brackets, and a renamed role.
_HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
_BRACKETS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
_TURNS = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ m.content }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_TEMPLATES = {"chatml": CHATML, "llama": _HEADERS, "mistral_v3": _BRACKETS, "gemma": _TURNS}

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
_LONG = {"max_position_embeddings": 131072}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 4.0, 6.0, 8.0],
}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 2,
    "topk_group": 1,
}
_CHUNKED = {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0, 1], "intermediate_size_mlp": 64}
# The last two layers read the K/V of the two before them, and the full layers have one wider head.
_SHARING = {
    **_WINDOWED,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 2000,
    "pad_token_id": 0,
}
# Hybrids have a recurrent layer on either side of an attention layer.
_DELTA = {
    **_GROUPED,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_DELTA_EXPERTS = {**_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 32}
_MAMBA = {**_GROUPED, "mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_GRANITE_HYBRID = {
    **_MAMBA,
    **_GRANITE_SCALES,
    "layer_types": _DELTA["layer_types"],
    "num_local_experts": 4,
    "shared_intermediate_size": 32,
}
_NEMOTRON = {
    **{name: value for name, value in _GROUPED.items() if name != "num_hidden_layers"},
    "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "moe"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
    "n_routed_experts": 4,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
}
# A convolution does not reach from the question to the reply, so only a second attention layer has stale K/V.
_CONVOLVED = {
    **_GROUPED,
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention"] * 2,
    "block_auto_adjust_ff_dim": False,
}
_SIGHT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_SIGHT |= {"image_size": 28, "patch_size": 14}
_QWEN_SIGHT = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
# Per model type that wraps a language model: the language model's type, and the wrapper's own config.
_WRAPPERS = {
    "gemma3": ("gemma3_text", {"vision_config": _SIGHT, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", {}),
    "llama4": (
        "llama4_text",
        {"vision_config": {**_SIGHT, "projector_input_dim": 8, "projector_output_dim": 8, "vision_output_dim": 8}},
    ),
    "mistral3": ("ministral3", {"vision_config": {**_SIGHT, "model_type": "pixtral"}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_SIGHT}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_SIGHT}),
}

# Per family: model type, vocabulary, and config. These need nothing outside the repository.
_OWN = {
    "plain": ("llama", "chatml", _GROUPED),
    "cohere2": ("cohere2", "chatml", {**_MIXED, "logit_scale": 1.0}),
    "deepseek_v3": ("deepseek_v3", "chatml", {**_SHAPE, **_LATENT}),
    "gemma": ("gemma", "chatml", _GROUPED),
    "gemma2": ("gemma2", "chatml", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3_own": ("gemma3", "gemma", _GEMMA),
    "gemma3_text": ("gemma3_text", "gemma", _GEMMA),
    "gemma4": ("gemma4", "gemma", _SHARING),
    "glm4": ("glm4", "chatml", _GROUPED),
    "gpt2": ("gpt2", "chatml", {**_SHAPE, "n_inner": 64}),
    "gpt_neox": ("gpt_neox", "chatml", {**_SHAPE, "rotary_pct": 0.5}),
    "gpt_oss": ("gpt_oss", "chatml", {**_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2, **_LONG}),
    "granite": ("granite", "chatml", {**_GROUPED, **_GRANITE_SCALES}),
    "llama4": ("llama4", "llama", {**_GROUPED, **_CHUNKED, "num_local_experts": 4}),
    "llama_own": ("llama", "llama", {**_GROUPED, "rope_parameters": _LLAMA_ROPE}),
    "ministral": ("ministral", "mistral_v3", _MIXED),
    "mistral3": ("mistral3", "mistral_v3", {**_WINDOWED, "max_position_embeddings": 262144}),
    "mistral_own": ("mistral", "mistral_v3", _WINDOWED),
    "mixtral": ("mixtral", "chatml", {**_WINDOWED, "num_local_experts": 4}),
    "olmo2": ("olmo2", "chatml", _GROUPED),
    "olmo3": ("olmo3", "chatml", _MIXED),
    "phi3": ("phi3", "chatml", _WINDOWED),
    "phi3_longrope": (
        "phi3",
        "chatml",
        {**_WINDOWED, "rope_parameters": _LONGROPE, "original_max_position_embeddings": LONGROPE_SWITCH},
    ),
    "qwen2_moe": (
        "qwen2_moe",
        "chatml",
        {**_MIXED, **_EXPERTS, "use_sliding_window": True, "shared_expert_intermediate_size": 32},
    ),
    "qwen2_own": ("qwen2", "chatml", {**_MIXED, "use_sliding_window": True}),
    "qwen3_moe": ("qwen3_moe", "chatml", {**_WINDOWED, **_EXPERTS, "use_sliding_window": True}),
    "qwen3_own": ("qwen3", "chatml", _GROUPED),
    "smollm3": ("smollm3", "chatml", {**_GROUPED, "no_rope_layers": [1, 0, 1]}),
    "starcoder2": ("starcoder2", "chatml", _WINDOWED),
}
# The same, after the name of one of `real_templates`. "qwen3" has its real vocabulary.
_OUTSIDE = {
    "qwen3": (None, "qwen3", None, _GROUPED),
    "qwen2": ("qwen2_5", *_OWN["qwen2_own"]),
    "llama": ("llama3_2", *_OWN["llama_own"]),
    "mistral": ("mistral", "mistral", "mistral", _WINDOWED),
    "mistral_v3": ("mistral_v3", "mistral", "mistral_v3", {**_GROUPED, "sliding_window": None}),
    "gemma3": ("gemma3", *_OWN["gemma3_own"]),
}
# Per hybrid: its family's real template where `real_templates` has it, and its config.
_HYBRID = {
    "qwen3_5_text": ("qwen3_5_think", _DELTA),
    "qwen3_5_moe_text": ("qwen3_6", _DELTA_EXPERTS),
    "qwen3_5": ("qwen3_5_nothink", _DELTA),
    "qwen3_5_moe": ("qwen3_5_think", _DELTA_EXPERTS),
    "qwen3_next": ("qwen3_instruct_2507", _DELTA_EXPERTS),
    "granitemoehybrid": (None, _GRANITE_HYBRID),
    "lfm2": ("lfm2", _CONVOLVED),
    "nemotron_h": ("nemotron_3_nano", _NEMOTRON),
    "falcon_h1": (None, {**_MAMBA, "mamba_d_ssm": 64}),
}
FAMILIES, OUTSIDE_FAMILIES, HYBRIDS = tuple(_OWN), tuple(_OUTSIDE), tuple(_HYBRID)
WINDOWED = tuple(family for family, (_, _, settings) in _OWN.items() if WINDOW in settings.values())


def build(family, folder, *, template=True, real=None, seed=0, **overrides):
    """Save a float32 model in `folder`, with `overrides` applied to its (text) config.

    `template` is True for the family's own, False for none, or the text of another. `real` names one of
    `real_templates`, which comes with its control tokens.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if family in _HYBRID:
        usual, settings = _HYBRID[family]
        template_name, model_type, vocabulary, real = None, family, "chatml", usual if real is None else real
    else:
        template_name, model_type, vocabulary, settings = _OUTSIDE.get(family) or (None, *_OWN[family])
    if family == "qwen3":
        own_template, base = real_templates.template("qwen3"), qwen3.CONFIG
        qwen3.save_tokenizer(folder)
    elif real:
        own_template, base = real_templates.template(real), save_real_tokenizer(real, folder)
    else:
        own_template = real_templates.template(template_name) if template_name else _TEMPLATES[vocabulary]
        base = _save_tokenizer(_CONTROLS[vocabulary], folder)
    if template:
        (folder / "chat_template.jinja").write_text(own_template if template is True else template)

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        config = _config(model_type, copy.deepcopy({**base, **settings, **overrides}))
        auto = AutoModelForImageTextToText if model_type in _WRAPPERS else AutoModelForCausalLM
        model = auto.from_config(config, dtype=torch.float32).requires_grad_(False)
        for name, weight in model.named_parameters():
            # So that a recurrent state remembers a question for as long as a trained one might.
            if name.endswith(("A_log", "dt_bias")):
                weight.uniform_(-4, -2) if name.endswith("A_log") else weight.zero_()
        model.save_pretrained(folder)
    if family == "qwen3":
        qwen3.save_generation_config(folder)
    _prove(folder)
    return folder


def _prove(folder):
    """Proofs are kept for the process, so a test that then breaks the engine gets as far as the splice checks."""
    from kvsplice.interventions.errors import KvspliceError
    from kvsplice.interventions.models.admission import admit
    from transformers import AutoConfig

    with contextlib.suppress(KvspliceError):
        admit(AutoConfig.from_pretrained(folder), folder.name)


def _config(model_type, settings):
    from transformers import AutoConfig

    if model_type not in _WRAPPERS:
        return AutoConfig.for_model(model_type, **settings)
    text_type, own = copy.deepcopy(_WRAPPERS[model_type])
    return AutoConfig.for_model(
        model_type,
        text_config={**settings, "model_type": text_type},
        initializer_range=settings["initializer_range"],
        tie_word_embeddings=False,
        **own,
    )


def save_real_tokenizer(name, folder):
    """With the control tokens and stop tokens of one of `real_templates`. Returns its config fields."""
    from tokenizers import Tokenizer

    fields = _save_tokenizer(real_templates.controls(name), folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return fields | {"eos_token_id": list(map(tokenizer.token_to_id, real_templates.stops(name)))}


def _save_tokenizer(controls, folder):
    """Train a byte-level BPE in which each word of the corpus is one token. Returns its config fields."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    bos, eos, others = controls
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
