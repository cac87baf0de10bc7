"""A model's config and tokenizer, loaded and vetted without its weights."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvsplice.interventions.errors import KvspliceError, first_line
from kvsplice.interventions.models.admission import admit
from kvsplice.interventions.models.architecture import Architecture

FOLDER_REVISION = "files:"


@dataclass(frozen=True)
class Checkpoint:
    """`revision` is the hub commit, or a fingerprint of a local folder's files."""

    name: str
    revision: str
    tokenizer: Any
    architecture: Architecture
    eos_ids: tuple[int, ...]
    config: Any = None

    @property
    def hub_revision(self) -> str | None:
        return None if self.revision.startswith(FOLDER_REVISION) else self.revision


def open_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig
    from transformers.utils import cached_file, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    local = Path(name).is_dir()
    if local and not (Path(name) / "config.json").is_file():
        raise KvspliceError(f"The folder {name} holds no model: it has no config.json.")
    try:
        config_file = Path(str(cached_file(name, "config.json", revision=revision)))
        commit = None if local else config_file.parent.name
        config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=False)
        architecture = admit(config, name)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=commit, trust_remote_code=False)
        has_settings = cached_file(
            name, "generation_config.json", revision=commit, _raise_exceptions_for_missing_entries=False
        )
        settings = GenerationConfig.from_pretrained(name, revision=commit) if has_settings else config.get_text_config()
    except OSError as error:
        raise KvspliceError(
            f"Cannot load {name}: it is missing, gated or unreachable. Check the name, and for a gated "
            f"model accept its licence and set HF_TOKEN. ({first_line(error)})"
        ) from None
    except ValueError as error:
        raise KvspliceError(f"Cannot load {name}: {first_line(error)}") from None
    if not tokenizer.encode("a", add_special_tokens=False):
        raise KvspliceError(f"Cannot load {name}: it has no tokenizer files.")
    configured = settings.eos_token_id
    eos = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])} - {None}
    return Checkpoint(name, commit or _fingerprint(Path(name)), tokenizer, architecture, tuple(sorted(eos)), config)


def _fingerprint(folder: Path) -> str:
    """Samples each file evenly: enough to tell fine-tunes apart without reading gigabytes."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin") or path.name in ("config.json", "tokenizer.json"):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, max(size // 512, 2**14)):
                    file.seek(offset)
                    digest.update(file.read(2**14))
    return FOLDER_REVISION + digest.hexdigest()[:16]
