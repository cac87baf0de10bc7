"""LoRA adapters: which can be spliced, and which weights they adapt."""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvsplice.interventions.errors import KvspliceError, first_line
from kvsplice.interventions.models.source import ADAPTER_CONFIG, CONFIG, Source, find_source


def find_base(source: Source) -> Source | None:
    """Where the weights beneath `source`'s adapter are, which may be `source` itself. None if it has no adapter."""
    if not (file := source.file(ADAPTER_CONFIG)):
        return None
    if not find_spec("peft"):
        raise KvspliceError(f"{source.name} holds an adapter, which needs peft: pip install peft.")
    settings = _read_settings(file)
    require_lora(settings, source.name)
    # As in transformers, only a folder can bring its own base: weights beside an adapter on the hub are often merged.
    if source.commit is None and source.file(CONFIG) and source.weight_file_bytes():
        return source
    base = settings.get("base_model_name_or_path")
    if not base:
        raise KvspliceError(f"The adapter {source.name} names no base model: set base_model_name_or_path in {file}.")
    try:
        found = find_source(str(base), settings.get("revision"))
    except (OSError, ValueError) as error:
        raise KvspliceError(
            f"The adapter {source.name} needs the base model {base}, which is missing, gated or unreachable. "
            f"({first_line(error)})"
        ) from None
    if found.file(ADAPTER_CONFIG):
        raise KvspliceError(f"The base of the adapter {source.name}, {base}, holds an adapter too. Merge that first.")
    return found


def require_lora(settings: Mapping[str, Any], name: str) -> None:
    """Other adapters add tokens of their own, or act by where a token stands in a pass, which packing changes."""
    kind = "activated LoRA" if settings.get("alora_invocation_tokens") else settings.get("peft_type")
    if kind != "LORA":
        kind = getattr(kind, "value", kind)
        raise KvspliceError(f"The adapter of {name} is of type {kind}, and only plain LoRA adapters can be spliced.")


def _read_settings(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise KvspliceError(f"{file} is not the JSON that peft writes: {first_line(error)}") from None
