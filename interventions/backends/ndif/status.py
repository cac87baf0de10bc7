"""The deployments on an NDIF server's status page."""

from __future__ import annotations

import re

from kvsplice.interventions.backends.ndif.service import Service
from kvsplice.interventions.errors import KvspliceError
from pydantic import BaseModel, ValidationError

# A model that also reads images is a language model beneath, under another pipeline task.
TEXT_TASK, IMAGE_TASK = "text-generation", "image-text-to-text"
_TENSOR_PARALLEL_ACTOR = re.compile(r"\.tp\.|TPModel")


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
