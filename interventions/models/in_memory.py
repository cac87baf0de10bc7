"""A transformers or nnsight model that the user already has: what it is, and what tells it from any other."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import nnsight
import torch
from kvsplice.interventions.backends.hooks import user_hooks
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.admission import admit
from kvsplice.interventions.models.checkpoint import Checkpoint, eos_ids, require_lora
from kvsplice.interventions.private import has_edits, hook_tables, module_of, uncompiled
from transformers import PreTrainedModel

_REVISION, _FORMER_REVISION = "memory:", "weights:"
_NO_EFFECT_ON_LOGITS = ("_name_or_path", "architectures", "transformers_version", "use_cache")
_ADAPTER_SWITCHES = ("active_adapters", "disable_adapters", "scaling")


def open_in_memory(model: Any, tokenizer: Any) -> tuple[Any, Checkpoint]:
    """The transformers module inside `model`, and its description. `tokenizer` may be None if `model` has one."""
    if isinstance(model, nnsight.Envoy):
        tokenizer = getattr(model, "tokenizer", None) if tokenizer is None else tokenizer
        model = _inside_nnsight(model)
    module = _inside_wrappers(model)
    name = module.name_or_path or type(module).__name__
    if tokenizer is None:
        raise KvspliceError("A model that is already loaded needs its tokenizer: load(model, tokenizer=...).")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise KvspliceError(
            f"The tokenizer is a {type(tokenizer).__name__}. Pass one from AutoTokenizer.from_pretrained, "
            "with mistral_format=False for a Mistral model."
        )
    # Copies, since encoding resets a tokenizer's padding, and building a model writes to its config.
    tokenizer, config = copy.deepcopy(tokenizer), copy.deepcopy(module.config)
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    with torch.random.fork_rng(devices=[]):
        architecture = admit(config, name, anew=True)
    stops = eos_ids(tokenizer, getattr(module, "generation_config", None) or config.get_text_config())
    return module, Checkpoint(name, current_revision(module, tokenizer, stops), tokenizer, architecture, stops, config)


def current_revision(module: Any, tokenizer: Any, stops: tuple[int, ...]) -> str:
    """A hash of the model as it is now. It reads every weight, since an edit may touch a single one."""
    described = [former_revision(module, tokenizer), stops, tokenizer.special_tokens_map, user_hooks(module)]
    return _REVISION + hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()[:16]


def former_revision(module: Any, tokenizer: Any) -> str:
    """What a stored run folder may know it by. That leaves out the stop tokens, and the tokenizer's special ones."""
    settings = {key: value for key, value in module.config.to_dict().items() if key not in _NO_EFFECT_ON_LOGITS}
    described = [settings, tokenizer.backend_tokenizer.to_str(), list(_attachments(module))]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode())
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_meta:
            raise KvspliceError(f"The model's {name} is not in memory. Load it without offloading, or pass its name.")
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return _FORMER_REVISION + digest.hexdigest()[:16]


def checksum(module: Any) -> list[object]:
    """Tells whether the model has been edited, in about the time of one decoding step.

    It sums the bytes of every weight, since torch does not count an edit that is made through `.data`.
    """
    sums = []
    for tensor in (*module.parameters(), *module.buffers()):
        data = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
        fits_words = len(data) % 8 == 0 and data.storage_offset() % 8 == 0
        sums.append((data.view(torch.int64) if fits_words else data).sum().to(module.device))
    return [torch.stack(sums).tolist(), list(_attachments(module)), module.config.to_dict()]


def _attachments(module: Any) -> Iterator[tuple[str, object]]:
    """What changes the computation without changing a weight: the user's hooks, by name, and adapters' switches."""
    for path, part in module.named_modules():
        for hook in (hook for table in hook_tables(part) for hook in table.values()):
            if not str(getattr(hook, "__module__", "")).startswith("transformers."):
                yield path, getattr(hook, "__qualname__", type(hook).__name__)
        if hasattr(part, "lora_A"):
            yield path, [getattr(part, switch, None) for switch in _ADAPTER_SWITCHES]


def _inside_nnsight(model: Any) -> Any:
    if has_edits(model):
        raise KvspliceError("This nnsight model has edits, which kvsplice's traces would leave out. Clear them first.")
    if not getattr(model, "dispatched", True):
        model.dispatch()  # As its own first trace would.
    return module_of(model)


def _inside_wrappers(model: Any) -> Any:
    """Beneath torch.compile and peft. LoRA layers are part of the module that peft wraps."""
    model = uncompiled(model)
    for settings in getattr(model, "peft_config", {}).values():
        require_lora(vars(settings), "this model")
    module = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not (isinstance(module, PreTrainedModel) and module.can_generate()):
        raise KvspliceError(
            f"Cannot load an object of type {type(model).__name__}: pass a hub id, a folder, or a transformers or "
            "nnsight language model with its head."
        )
    return module
