"""Finds a usable deployment on an NDIF server's status page, or says why there is none and what to use instead."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvsplice.interventions.backends.ndif.service import Service
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.admission import admit
from kvsplice.interventions.models.checkpoint import Checkpoint
from pydantic import BaseModel, ValidationError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig
from transformers.utils import cached_file

# A model that also reads images is a language model beneath, under another pipeline task.
TEXT_TASK, IMAGE_TASK = "text-generation", "image-text-to-text"
_TENSOR_PARALLEL_ACTOR = re.compile(r"\.tp\.|TPModel")

SPLIT_HEADS = "so each GPU's cache holds only some of the heads, and a splice needs them all"
# Payloads are nnsight's pickled objects, and the shipped code relies on transformers 5's caches.
_SERIES = {"nnsight": "0.8", "transformers": "5"}
_COMMIT = re.compile(r"[0-9a-f]{40}")
# The status page has no chat templates, so names have to tell.
_CHAT_NAME = re.compile(r"instruct|chat|-it\b|gpt-oss|(qwen3|smollm3)(?!.*base)", re.IGNORECASE)
_ALWAYS_THINKS = re.compile(r"-r1\b|qwq|think|reasoning", re.IGNORECASE)


class Replica(BaseModel):
    """One copy of a model, under the page's own field names. A `revision` of None is the main branch."""

    repo_id: str
    model_key: str
    task: str | None = None
    revision: str | None = None
    # The model's config, as JSON.
    config: str | None = None
    pinned: bool | None = None
    deployment_level: str | None = None
    application_state: str | None = None
    actor_class: str | None = None
    gpus: int | None = None
    # None where the server's default applies, which the page does not give.
    execution_timeout_seconds: float | None = None

    @property
    def splits_heads(self) -> bool:
        """Whether it is tensor-parallel. Other models on several GPUs have whole layers on each."""
        return self.gpus != 1 and bool(_TENSOR_PARALLEL_ACTOR.search(self.actor_class or ""))


def language_models(service: Service) -> list[Replica]:
    """Those that are loaded; the page also lists models that are merely downloaded."""
    entries = (service.get("/status").get("deployments") or {}).values()
    try:
        replicas = [Replica(**entry) for entry in entries if entry.get("model_key") and entry.get("repo_id")]
    except ValidationError:
        raise KvspliceError(f"{service.address} lists its models in a form that kvsplice does not know.") from None
    return [replica for replica in replicas if replica.task in (TEXT_TASK, IMAGE_TASK, None)]


@dataclass(frozen=True)
class Deployment:
    """The model to ask for. `revision` and `timeout` are None where the server does not say.

    `replicas` are all the language models that the server has loaded.
    """

    model_key: str
    task: str
    revision: str | None
    timeout: float | None
    replicas: tuple[Replica, ...]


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
    """The best running deployment, or else a request for a new one. The first job tells if this key may use it."""
    if checkpoint.adapter:
        raise KvspliceError(
            f"{checkpoint.name} has a LoRA adapter, and a server would run its base model alone. "
            "Run without --remote, or merge the adapter and deploy the merged model."
        )
    replicas = tuple(language_models(service))
    hosted = _hosting(replicas, checkpoint)
    hosted.sort(key=lambda replica: (not replica.pinned, replica.deployment_level != "HOT"))
    hosted = [replica for replica in hosted if not _contradicts(replica.revision, checkpoint)]
    # Replicas of one key share a queue, so a job may land on any of them.
    split = {replica.model_key for replica in hosted if replica.splits_heads}
    if best := next((replica for replica in hosted if replica.model_key not in split), None):
        limits = [r.execution_timeout_seconds for r in hosted if r.model_key == best.model_key]
        timeout = min(filter(None, limits), default=None)
        return Deployment(best.model_key, best.task or TEXT_TASK, best.revision, timeout, replicas)
    if split:
        raise unavailable(service, checkpoint, f"It runs tensor-parallel there, {SPLIT_HEADS}", replicas)
    task = TEXT_TASK if type(checkpoint.config) in MODEL_FOR_CAUSAL_LM_MAPPING else IMAGE_TASK
    fields = {"repo_id": _name_on_server(checkpoint), "revision": checkpoint.hub_revision, "task": task}
    model_key = f"nnsight.modeling.transformers.TransformersModel:{json.dumps(fields)}"
    return Deployment(model_key, task, checkpoint.hub_revision, None, replicas)


def unavailable(service: Service, checkpoint: Checkpoint, reason: str, replicas: Sequence[Replica]) -> KvspliceError:
    """The refusal of a model, with what to use in its place among the `replicas` that this key can reach."""
    of_this_model = _hosting(replicas, checkpoint)
    if other := next((r for r in of_this_model if not r.splits_heads and _contradicts(r.revision, checkpoint)), None):
        remedy = f"It runs another revision of it. Pass --revision {other.revision or 'main'}."
    elif names := chat_models(replica for replica in replicas if replica not in of_this_model):
        remedy = f"Pass --model with one of its chat models: {', '.join(names)}."
    else:
        remedy = "It lists no chat model that kvsplice can use: pick another server with --host."
    return KvspliceError(f"{checkpoint.name} is not available on {service.address}. {reason.rstrip('.')}. {remedy}")


def _name_on_server(checkpoint: Checkpoint) -> str:
    return checkpoint.name if checkpoint.hub_revision else os.path.abspath(checkpoint.name)


def _hosting(replicas: Sequence[Replica], checkpoint: Checkpoint) -> list[Replica]:
    return [replica for replica in replicas if replica.repo_id.casefold() == _name_on_server(checkpoint).casefold()]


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


def chat_models(replicas: Iterable[Replica]) -> list[str]:
    """The names of those that beds could run on."""
    named = {
        replica.repo_id: replica.config
        for replica in replicas
        if _CHAT_NAME.search(replica.repo_id)
        and not _ALWAYS_THINKS.search(replica.repo_id)
        and not replica.splits_heads
        and replica.application_state != "UNHEALTHY"
    }
    return sorted(name for name, config in named.items() if not config or _is_admitted(config, name))


def _is_admitted(config: str, name: str) -> bool:
    try:
        admit(AutoConfig.for_model(**json.loads(config)), name)
    except (KvspliceError, ValueError, TypeError):
        return False
    return True
