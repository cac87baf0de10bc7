"""Runs jobs on this machine's CPU or GPUs."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib.metadata import version
from typing import Any

import nnsight
import torch
from kvsplice.interventions import splice
from kvsplice.interventions.backends import devices
from kvsplice.interventions.backends.cpu_kernels import describe_products, products_for
from kvsplice.interventions.backends.devices import resolve_device as resolve_device
from kvsplice.interventions.backends.last_layer import last_mlp, only_where_read
from kvsplice.interventions.backends.torch_settings import full_precision, without_cudnn_attention
from kvsplice.interventions.backends.weights import load_weights
from kvsplice.interventions.compile.plan import Job, Output
from kvsplice.interventions.errors import JobTooLarge, KvspliceError
from kvsplice.interventions.limits import GIB, Limits, sized_for
from kvsplice.interventions.listener import SILENT, Listener
from kvsplice.interventions.models.checkpoint import Checkpoint


def local_limits(checkpoint: Checkpoint, dtype: str, device: str, cap: int | None = None) -> Limits:
    """What `LocalBackend.load` would size jobs to. A `cap` is taken at its word, so as to plan for another machine."""
    spare = devices.spare_bytes(device, cap or devices.free_bytes(device), checkpoint.weight_bytes(dtype))
    return sized_for(dtype, spare, accelerator=device != "cpu")


class LocalBackend:
    """Given `cached_layers`, the number of layers that keep K/V, passes skip the last MLP where no logits are read."""

    def __init__(self, module: Any, dtype: str, device: str, spare_bytes: int, cached_layers: int = 0) -> None:
        self.module = module
        self.device = device
        self._cached_layers = cached_layers
        self._last_mlp = last_mlp(module) if cached_layers and device == "cpu" else None
        self.limits = sized_for(dtype, spare_bytes, accelerator=device != "cpu")

    @classmethod
    def load(cls, checkpoint: Checkpoint, dtype: str, device: str, cap: int | None = None) -> LocalBackend:
        """`cap` is the most bytes to use, weights included."""
        weights, free = checkpoint.weight_bytes(dtype), devices.free_bytes(device)
        if cap and weights >= cap:
            raise KvspliceError(f"The weights of {checkpoint.name} alone need more than --max-memory {cap / GIB:g}.")
        if weights > free:
            several = device.startswith("cuda") and torch.cuda.device_count() > 1
            raise KvspliceError(
                f"{checkpoint.name} needs {weights / GIB:.1f} GiB in {dtype}, and {device} has {free / GIB:.1f} GiB "
                f"free. Use {f'--device {devices.SHARDED}, ' if several else ''}a smaller model, or --remote."
            )
        if cap:
            devices.enforce_cap(device, cap)
        module = load_weights(checkpoint, dtype, device)
        # transformers widens quantised weights for which the hardware has no kernels.
        weights = max(weights, module.get_memory_footprint())
        spare = devices.spare_bytes(device, min(free, cap or free), weights)
        return cls(module, dtype, device, spare, checkpoint.architecture.layers)

    @cached_property
    def model(self) -> Any:
        return nnsight.NNsight(self.module)

    def execute(self, job: Job, listener: Listener = SILENT) -> Output:
        try:
            with (
                self._ready_model() as model,
                self._eager_attention() if job["reads_attention"] else nullcontext(),
                full_precision(),
                without_cudnn_attention(),
                products_for(self.limits.dtype) if self.device == "cpu" else nullcontext(),
                only_where_read(self.module, self._last_mlp, self._cached_layers) if self._last_mlp else nullcontext(),
                self._reporting_progress(job, listener),
            ):
                return splice.execute(model, job)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed job's tensors alive.
        gc.collect()
        (torch.mps if self.device == "mps" else torch.cuda).empty_cache()
        raise JobTooLarge(f"{self.device} ran out of memory.")

    @contextmanager
    def _ready_model(self) -> Iterator[Any]:
        """The nnsight model, for the length of one job."""
        with torch.inference_mode():
            yield self.model

    @contextmanager
    def _eager_attention(self) -> Iterator[None]:
        """Every layer reads its implementation from this config when it runs."""
        config = self.module.config.get_text_config()
        usual, config._attn_implementation_internal = config._attn_implementation, "eager"
        try:
            yield
        finally:
            config._attn_implementation_internal = usual

    def _reporting_progress(self, job: Job, listener: Listener) -> Any:
        """Counts tokens as they enter the model, supposing that a generation ends half-way to its cap."""
        rows = [row for step in job["steps"] for row in step.get("rows", ())]
        expected = 1 + sum(len(step.get("ids", ())) for step in job["steps"]) + sum(r["max_steps"] for r in rows) / 2
        done = 0

        def count(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            nonlocal done
            listener.on_progress(min(done / expected, 0.99))
            done += inputs[0].numel()

        return self.module.get_input_embeddings().register_forward_pre_hook(count)

    def describe(self) -> dict[str, Any]:
        kernels = describe_products(self.limits.dtype) if self.device == "cpu" else "default"
        return {
            "backend": "local",
            "device": devices.device_name(self.device),
            "kernels": f"{kernels}, last MLP only where read" if self._last_mlp else kernels,
            "versions": {name: version(name) for name in ("torch", "transformers", "nnsight")},
        }
