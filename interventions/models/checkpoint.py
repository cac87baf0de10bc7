"""A model's config and tokenizer, loaded and vetted without its weights."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kvsplice.interventions.errors import KvspliceError, first_line, refuse_broken_companion
from kvsplice.interventions.limits import weight_bytes
from kvsplice.interventions.models.admission import admit
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.models.fingerprint import fingerprint, sampled_fingerprint
from kvsplice.interventions.models.source import ADAPTER_CONFIG, CONFIG, Source, find_source

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
# transformers reads this one only for a processor.
_TEMPLATE_FILE = "chat_template.json"
Admitting = Callable[[Any, str], Architecture]
"""From a config and the model's name, as `admit`."""


@dataclass(frozen=True)
class Checkpoint:
    """A model without its weights.

    `revision` tells a run's weights from any others: a hub commit, or a fingerprint, and an adapter's base.

    `weights` and `adapter` say where to load from; `weights` is None for a model that is already in memory.
    `quantised_bytes` is the size of a quantised model's files.
    """

    name: str
    revision: str
    tokenizer: Any
    architecture: Architecture
    eos_ids: tuple[int, ...]
    config: Any = None
    weights: Source | None = None
    adapter: Source | None = None
    quantised_bytes: int | None = None

    @property
    def hub_revision(self) -> str | None:
        """The commit of a plain hub model. Every other kind of revision has a label, which ends in a colon."""
        return None if ":" in self.revision else self.revision

    def revision_now(self, of_folder: Callable[[Path], str] = fingerprint) -> str:
        """What `revision` would be if its files were opened again."""
        assert self.weights
        return _revision(self.adapter or self.weights, self.weights, of_folder)

    def former_revision(self) -> str:
        """What a stored run folder may know it by, in place of `revision`."""
        return self.revision_now(sampled_fingerprint)

    def weight_bytes(self, dtype: str) -> int:
        return self.quantised_bytes or weight_bytes(self.architecture, dtype)


def open_checkpoint(name: str, revision: str | None = None, admitting: Admitting = admit) -> Checkpoint:
    try:
        return _open(find_source(name, revision), admitting)
    except OSError as error:
        refuse_broken_companion(error)
        raise KvspliceError(
            f"Cannot load {name}: it is missing, gated or unreachable. Check the name, and for a gated "
            f"model accept its licence and set HF_TOKEN. ({first_line(error)})"
        ) from None
    except (ValueError, ImportError, RuntimeError) as error:
        refuse_broken_companion(error)
        raise KvspliceError(f"Cannot load {name}: {first_line(error)}") from None


def eos_ids(tokenizer: Any, settings: Any) -> tuple[int, ...]:
    """The tokenizer's EOS, and those of a generation config or a model config."""
    configured = getattr(settings, "eos_token_id", None)
    ids = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}
    return tuple(sorted(ids))


def _open(source: Source, admitting: Admitting) -> Checkpoint:
    from transformers import AutoConfig, GenerationConfig

    base = find_base(source)
    weights = base or source
    config = AutoConfig.from_pretrained(weights.name, revision=weights.commit, trust_remote_code=False)
    quantised = _is_quantised(config, weights.name)
    architecture = admitting(config, source.name)
    # An adapter may have been trained with a tokenizer or template of its own.
    tokenizer = _open_tokenizer(source if source.file("tokenizer_config.json") else weights, config)
    if not tokenizer.chat_template and (file := source.file(_TEMPLATE_FILE) or weights.file(_TEMPLATE_FILE)):
        tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
    settings = config.get_text_config()
    if holder := next((place for place in (source, weights) if place.file("generation_config.json")), None):
        settings = GenerationConfig.from_pretrained(holder.name, revision=holder.commit)
    return Checkpoint(
        name=source.name,
        revision=_revision(source, weights, fingerprint),
        tokenizer=tokenizer,
        architecture=architecture,
        eos_ids=eos_ids(tokenizer, settings),
        config=config,
        weights=weights,
        adapter=source if base else None,
        quantised_bytes=weights.weight_file_bytes() if quantised else None,
    )


def _revision(source: Source, weights: Source, of_folder: Callable[[Path], str]) -> str:
    revision = source.revision(of_folder)
    return revision if weights == source else f"{revision}+base:{weights.revision(of_folder)}"


def _is_quantised(config: Any, name: str) -> bool:
    """Refuses a method that transformers does not know, since it would load the weights without their scales."""
    settings = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    if not settings:
        return False
    from transformers.quantizers import AutoHfQuantizer

    if not AutoHfQuantizer.supports_quant_method(settings):
        raise KvspliceError(
            f"{name} is quantised by {settings['quant_method']}, which transformers cannot load. "
            "Use the unquantised model, or another quantisation of it."
        )
    return True


def _open_tokenizer(source: Source, config: Any) -> Any:
    """Always one with a chat template in Jinja, which mistral-common's own tokenizer does not have."""
    from transformers import AutoTokenizer

    if not source.file("tokenizer.json") and (tekken := source.file("tekken.json")):
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        template = source.file("chat_template.jinja")
        converted = convert_tekken_tokenizer(str(tekken), template.read_text(encoding="utf-8") if template else None)
        converted.add_bos_token = True  # Mistral's models start every document with it, and the converter does not.
        return converted
    absent = KvspliceError(f"Cannot load {source.name}: it has no tokenizer files.")
    if not any(map(source.file, _TOKENIZER_FILES)):
        raise absent
    tokenizer = AutoTokenizer.from_pretrained(
        source.name, revision=source.commit, config=config, trust_remote_code=False, mistral_format=False
    )
    if not tokenizer.encode("a", add_special_tokens=False):
        raise absent
    return tokenizer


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
