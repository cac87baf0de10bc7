"""Loads a checkpoint's weights, and refuses a model that is not the one in its files."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from kvsplice.interventions.errors import KvspliceError, first_line, refuse_broken_companion
from kvsplice.interventions.models.architecture import model_class
from kvsplice.interventions.models.checkpoint import Checkpoint
from kvsplice.interventions.models.source import ADAPTER_CONFIG, Source
from transformers.utils.logging import set_tqdm_hook

# Old checkpoints store the causal mask, which is no weight.
_STORED_MASK = re.compile(r"\.(attn|attention)\.(masked_)?bias$")


def load_weights(checkpoint: Checkpoint, dtype: str, device: str) -> Any:
    """The transformers model, with its adapter, ready for inference."""
    name, weights, adapter = checkpoint.name, checkpoint.weights, checkpoint.adapter
    assert weights is not None
    with _loading(name), _without_adapter(weights, adapter) as location:
        module, report = model_class(checkpoint.config).from_pretrained(
            location,
            revision=weights.commit,
            dtype=getattr(torch, dtype),
            device_map=device,
            attn_implementation=checkpoint.architecture.attention,
            output_loading_info=True,
            # transformers would fetch kernels from the hub on a GPU, and the proof covers only its own code.
            use_kernels=False,
        )
    unused = [key for key in report["unexpected_keys"] if _belongs_to_the_computation(module, key)]
    _require_whole(name, report["missing_keys"], unused)
    if adapter:
        with _loading(name):
            report = module.load_adapter(adapter.name, adapter_kwargs={"revision": adapter.commit})
        _require_whole(f"The adapter of {name}", report.missing_keys, report.unexpected_keys)
    return module.eval().requires_grad_(False)


def _require_whole(what: str, missing: Iterable[str], unused: Iterable[str]) -> None:
    if missing := sorted(missing):
        raise KvspliceError(f"{what} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if unused := sorted(unused):
        raise KvspliceError(
            f"{what} has {len(unused)} weights that transformers would leave out, such as {unused[0]}, so another "
            "model would be measured. Its config may not match its weights, or may not declare their quantisation."
        )


def _belongs_to_the_computation(module: Any, key: str) -> bool:
    """Whether a stored tensor sits inside a layer that runs, or beside a weight that is used.

    Others, such as a vision tower or a value head, change no logit. transformers' own report shows them.
    """
    if _STORED_MASK.search(key):
        return False
    for owner in (module, module.base_model):
        for part in key.split(".")[:-1]:
            parent, owner = owner, dict(owner.named_children()).get(part)
            if owner is None:
                break
            if isinstance(parent, torch.nn.ModuleList) or list(owner.parameters(recurse=False)):
                return True
    return False


@contextmanager
def _without_adapter(weights: Source, adapter: Source | None) -> Iterator[str]:
    """Hides an adapter that lies beside the weights: transformers would load both, and report on the adapter alone."""
    if weights != adapter:
        yield weights.name
        return
    with tempfile.TemporaryDirectory() as view:
        for path in Path(weights.name).resolve().iterdir():
            if path.name != ADAPTER_CONFIG:
                (Path(view) / path.name).symlink_to(path)
        yield view


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Hides transformers' progress bar, though not its warnings, and turns a failure into one line."""
    previous = set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    except Exception as error:  # safetensors, the hub, torch and each quantiser have their own error classes
        refuse_broken_companion(error)
        raise KvspliceError(f"Cannot load the weights of {name}: {first_line(error)}") from error
    finally:
        set_tqdm_hook(previous)
