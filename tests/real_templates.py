"""The real chat templates that the `trl` package ships, each with the control tokens of its family."""

import re
from importlib.metadata import distribution

_TAGS = "think|tool_call|tool_response|arg_key|arg_value|function_calls|assistant|sop|s|\\w+_of_\\w+"
_CONTROL = re.compile(rf"<\|[^<>\s|]+\|?>|<｜[^<>]+?｜>|<\w+\|>|\[/?g?[A-Z_]{{3,}}\]|</?(?:{_TAGS})>")
# By the start of a template's name, the tokens at which that family stops. The first is its tokenizer's EOS.
_STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    ("gemma4", "diffusion_gemma"): ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    ("idefics", "smolvlm"): ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    ("llava", "mistral"): ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    ("phi3", "phi4_mini"): ["<|endoftext|>", "<|end|>"],
    "": ["<|im_end|>"],
}


def _folder():
    """Looked for only when a template is read, so that the tests which read none run without trl."""
    return distribution("trl").locate_file("trl/chat_templates")


def names():
    return sorted(path.stem for path in _folder().glob("*.jinja"))


def template(name):
    return (_folder() / f"{name}.jinja").read_text()


def stops(name):
    return next(tokens for start, tokens in _STOPS.items() if name.startswith(start))


def controls(name):
    """Its BOS, its EOS, and its other control tokens."""
    eos, *others = stops(name)
    return "<bos>", eos, sorted({*others, *_CONTROL.findall(template(name))} - {eos})
