"""What an NDIF server's own pages say, before any job, about whether it can run a checkpoint."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvsplice.interventions.backends.ndif.service import Service
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.checkpoint import Checkpoint
from transformers.utils import cached_file

TASK = "text-generation"
# Payloads are nnsight's pickled objects, and the shipped code relies on transformers 5's caches.
_SERIES = {"nnsight": "0.8", "transformers": "5"}
_COMMIT = re.compile(r"[0-9a-f]{40}")
# The status page has no chat templates, so names have to tell.
_CHAT_NAME = re.compile(r"instruct|chat|-it\b|-r1\b|qwq|(qwen3|smollm3)(?!.*base)", re.IGNORECASE)


@dataclass(frozen=True)
class Deployment:
    """The model to ask for. `revision` and `timeout` are None where the server does not say."""

    model_key: str
    revision: str | None
    timeout: float | None
    chat_models: tuple[str, ...]


def server_versions(service: Service) -> dict[str, str | None]:
    page = service.get("/env")
    packages = page.get("packages") or {}
    for name, series in _SERIES.items():
        if not f"{packages.get(name)}.".startswith(f"{series}."):
            raise KvspliceError(
                f"{service.address} has {name} {packages.get(name, 'missing')}, and kvsplice needs {series}.x there. "
                "Pick another server with --host, or run without --remote."
            )
    versions = {name: packages.get(name) for name in ("torch", "transformers", "nnsight")}
    return {**versions, "python": str(page.get("python_version", "")).partition(" ")[0] or None}


def find_deployment(service: Service, checkpoint: Checkpoint) -> Deployment:
    """The best deployment that this key can reach, or else a request for a new one."""
    entries = [entry for entry in (service.get("/status").get("deployments") or {}).values() if _generates(entry)]
    identity = service.get("/whoami")
    # Other keys, and servers without keys, may deploy on demand: the first job finds out.
    standard_key = bool(identity.get("email")) and not identity.get("tags")
    if standard_key:
        entries = [entry for entry in entries if entry.get("pinned")]
    chat_models = tuple(sorted({entry["repo_id"] for entry in entries if _is_usable_chat_model(entry)}))

    name = checkpoint.name if checkpoint.hub_revision else os.path.abspath(checkpoint.name)
    hosted = [entry for entry in entries if entry["repo_id"].casefold() == name.casefold()]
    hosted.sort(key=lambda entry: (not entry.get("pinned"), entry.get("deployment_level") != "HOT"))
    for entry in hosted:
        revision = entry.get("revision")
        if not _contradicts(revision, checkpoint):
            return Deployment(entry["model_key"], revision, entry.get("execution_timeout_seconds"), chat_models)
    if hosted and standard_key:
        revision = hosted[0].get("revision") or "main"
        raise KvspliceError(
            f"{service.address} runs {checkpoint.name} at revision {revision}, not {checkpoint.revision}. "
            f"Pass --revision {revision}."
        )
    if standard_key:
        raise unavailable(service, checkpoint, "This key reaches only pinned models.", chat_models)
    fields = {"repo_id": name, "revision": checkpoint.hub_revision, "task": TASK}
    model_key = f"nnsight.modeling.transformers.TransformersModel:{json.dumps(fields)}"
    return Deployment(model_key, checkpoint.hub_revision, None, chat_models)


def unavailable(service: Service, checkpoint: Checkpoint, reason: str, chat_models: tuple[str, ...]) -> KvspliceError:
    remedy = (
        f"Pass --model with one of its chat models: {', '.join(chat_models)}."
        if chat_models
        else "It lists no chat model that kvsplice can use: pick another server with --host."
    )
    return KvspliceError(f"{checkpoint.name} is not available on {service.address}. {reason.rstrip('.')}. {remedy}")


def _contradicts(revision: str | None, checkpoint: Checkpoint) -> bool:
    """Whether a server's `revision` (None for the main branch) is known to be another commit."""
    if checkpoint.hub_revision is None:
        return False
    if not _COMMIT.fullmatch(revision or ""):
        try:
            revision = Path(str(cached_file(checkpoint.name, "config.json", revision=revision))).parent.name
        except OSError:
            return False
    return revision != checkpoint.hub_revision


def _generates(entry: dict[str, Any]) -> bool:
    return bool(entry.get("model_key") and entry.get("repo_id")) and entry.get("task") in (TASK, None)


def _is_usable_chat_model(entry: dict[str, Any]) -> bool:
    # A hint only: admission decides when a model is asked for.
    spliceable = not entry.get("config") or "mamba" not in entry["config"]
    return spliceable and entry.get("application_state") != "UNHEALTHY" and bool(_CHAT_NAME.search(entry["repo_id"]))
