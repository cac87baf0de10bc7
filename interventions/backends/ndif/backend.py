"""Runs jobs on an NDIF server, by shipping `splice.py` and its helpers to it. No weights are loaded here."""

from __future__ import annotations

import copy
from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import nnsight
import torch
from kvsplice.interventions import execution, splice
from kvsplice.interventions.backends.ndif.errors import NOT_EAGER, ModelUnavailable, NotPinned
from kvsplice.interventions.backends.ndif.limits import remote_limits
from kvsplice.interventions.backends.ndif.preflight import (
    SPLIT_HEADS,
    TEXT_TASK,
    find_deployment,
    server_versions,
    unavailable,
)
from kvsplice.interventions.backends.ndif.service import Service
from kvsplice.interventions.compile.plan import Plan
from kvsplice.interventions.engine import SILENT, Listener
from kvsplice.interventions.errors import JobTooLarge, KvspliceError, first_line
from kvsplice.interventions.execution.caches import kv_layers_of
from kvsplice.interventions.execution.interpreter import execute
from kvsplice.interventions.job import Job, Output
from kvsplice.interventions.limits import DTYPE_BYTES
from kvsplice.interventions.models.checkpoint import Checkpoint
from kvsplice.interventions.splice import trace
from nnsight.schema.request import RequestModel
from nnsight.tracing.backend import Backend
from transformers import AutoModelForImageTextToText

# `execution/state.py` only declares types.
_EXECUTION = [found.name for found in iter_modules(execution.__path__) if found.name != "state"]
SHIPPED_MODULES = (splice, *(import_module(f"{execution.__name__}.{name}") for name in _EXECUTION))


class RemoteBackend:
    """A model on an NDIF server. `jobs` counts the jobs submitted, the first tiny one included and retries not."""

    def __init__(self, checkpoint: Checkpoint, service: Service, on_status: Callable[[str], None]) -> None:
        self.jobs = 0
        self._checkpoint = checkpoint
        self._service = service
        self._versions = server_versions(service)
        self._deployment = find_deployment(service, checkpoint)
        self._model = weightless_model(checkpoint, self._deployment.task)
        self.limits = remote_limits(checkpoint.architecture, self._inspect(on_status), self._deployment.timeout)

    @classmethod
    def connect(
        cls, checkpoint: Checkpoint, host: str | None, on_status: Callable[[str], None] = lambda status: None
    ) -> RemoteBackend:
        """Vet the server and run one tiny job on it, whose wait in the queue `on_status` hears of."""
        return cls(checkpoint, Service(host), on_status)

    def execute(self, job: Job, listener: Listener = SILENT) -> Output:
        eager = job.get("reads_attention", False)
        output: Output = self._submit(job_payload(self._model, job), listener.on_status, eager=eager)["output"]
        return output

    def describe(self) -> dict[str, Any]:
        return {
            "backend": "ndif",
            "device": self._service.address,
            "versions": self._versions,
            "server_revision": self._deployment.revision,
        }

    def _inspect(self, on_status: Callable[[str], None]) -> str:
        """The dtype that the server really computes in, once its cache and attention are known to be right."""
        checkpoint, address = self._checkpoint, self._service.address
        needs_eager = checkpoint.architecture.attention == "eager"
        empty = Plan(checkpoint.architecture).job(remote_limits(checkpoint.architecture, "float32"))
        try:
            facts = self._submit(inspection_payload(self._model, empty, needs_eager), on_status)["facts"]
        except JobTooLarge as error:
            raise KvspliceError(f"Even a one-token job is too large for {address}: {error}") from None
        if facts["dtype"] not in DTYPE_BYTES:
            raise KvspliceError(f"{address} computes {checkpoint.name} in {facts['dtype']}: use another model.")
        # A deployment made on demand, or by an operator's own class, shows only here that it is tensor-parallel.
        if facts["heads"] < checkpoint.architecture.kv_heads:
            reason = f"Its cache there has {facts['heads']} K/V heads of {checkpoint.architecture.kv_heads}"
            reason += f": it seems to run tensor-parallel, {SPLIT_HEADS}"
            raise unavailable(self._service, checkpoint, reason, self._deployment.replicas)
        if needs_eager and not facts["eager"]:
            raise KvspliceError(NOT_EAGER)
        return str(facts["dtype"])

    def _submit(self, payload: bytes, on_status: Callable[[str], None], *, eager: bool = False) -> Any:
        self.jobs += 1
        env = {"attn_implementation": "eager" if eager else self._checkpoint.architecture.attention}
        try:
            return self._service.run(self._deployment.model_key, env, payload, on_status)
        except ModelUnavailable as error:
            reachable = [r for r in self._deployment.replicas if r.pinned or not isinstance(error, NotPinned)]
            raise unavailable(self._service, self._checkpoint, str(error), reachable) from None


def weightless_model(checkpoint: Checkpoint, task: str = TEXT_TASK) -> Any:
    """The module tree on the meta device, which stands in a payload for the server's model under `task`."""
    attention = {"attn_implementation": checkpoint.architecture.attention}
    tokenizer = copy.deepcopy(checkpoint.tokenizer)  # nnsight changes its padding.
    try:
        if task == TEXT_TASK:
            return nnsight.TransformersModel(
                checkpoint.name, revision=checkpoint.hub_revision, task=task, tokenizer=tokenizer, **attention
            )
        # The server's modules, but not its pipeline, which would need image libraries here. Traces use no
        # pipeline, so any that accepts every model will do.
        with torch.device("meta"):
            module = AutoModelForImageTextToText.from_config(copy.deepcopy(checkpoint.config), **attention)
        return nnsight.TransformersModel(module, task="feature-extraction", tokenizer=tokenizer, device="meta")
    except (OSError, ValueError) as error:
        raise KvspliceError(f"nnsight cannot describe {checkpoint.name} to a server: {first_line(error)}") from None


class _Serializer(Backend):  # type: ignore[misc]
    """Keeps a session's block as bytes instead of running it, so that retries need not rebuild it."""

    payload: bytes

    def __call__(self, tracer: Any) -> None:
        for module in SHIPPED_MODULES:
            nnsight.register(module)
        self.payload = RequestModel.serialize(tracer, compress=True)


def job_payload(model: Any, job: Job) -> bytes:
    serializer = _Serializer()
    with model.session(backend=serializer):
        output = nnsight.save(execute(model, job))  # noqa: F841 (the server returns it by this name)
    return serializer.payload


def inspection_payload(model: Any, empty_job: Job, needs_eager: bool) -> bytes:
    serializer = _Serializer()
    with model.session(backend=serializer):
        facts = nnsight.save({"dtype": execute(model, empty_job)["dtype"]})
        zero = torch.zeros(1, 1, dtype=torch.long)
        seen = trace(model, {"input_ids": zero, "position_ids": zero, "output_attentions": needs_eager})
        layers = kv_layers_of(seen["cache" if "cache" in seen else "past_key_values"])
        facts["heads"] = max(layer.keys.shape[1] for layer in layers.values())
        # Only eager attention returns its weights. The config would not tell: a sandbox has its own.
        facts["eager"] = any(weights is not None for weights in seen.get("attentions") or ())
    return serializer.payload
