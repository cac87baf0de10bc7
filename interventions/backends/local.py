"""Runs jobs on this machine's CPU or GPUs."""

from __future__ import annotations

import gc
from contextlib import nullcontext
from importlib.metadata import version
from typing import Any

import nnsight
import psutil
import torch
from kvsplice.interventions import splice
from kvsplice.interventions.backends.cpu_kernels import WidenedProducts, has_native
from kvsplice.interventions.compile.plan import Job, Output
from kvsplice.interventions.errors import JobTooLarge, KvspliceError, first_line
from kvsplice.interventions.limits import GIB, sized_for, weight_bytes
from kvsplice.interventions.listener import SILENT, Listener
from kvsplice.interventions.models.architecture import model_class
from kvsplice.interventions.models.checkpoint import Checkpoint

SHARDED = "balanced"
# Past this, a CPU gains nothing from larger batches, and other programs need the memory.
CPU_WORKING_MEMORY = 10 * GIB


def resolve_device(device: str | None) -> str:
    if device in (None, "auto"):
        return "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(device).partition(":")
    if device != "cpu" and not (kind in ("cuda", SHARDED) and (index or "0").isdigit()):
        raise KvspliceError(f"Unknown device {device!r}: use cpu, cuda, cuda:N or {SHARDED}.")
    if device != "cpu" and int(index or 0) >= torch.cuda.device_count():
        raise KvspliceError(f"Device {device} is not available: torch sees {torch.cuda.device_count()} GPUs.")
    return str(device)


def default_dtype(device: str) -> str:
    """bf16 wherever the hardware computes in it; emulated, it is slower than float32."""
    native = device != "cpu" or has_native("bfloat16")
    return "bfloat16" if native else "float32"


def free_bytes(device: str) -> int:
    if device == "cpu":
        return int(psutil.virtual_memory().available)
    if device == SHARDED:
        return min(free_bytes(f"cuda:{i}") for i in range(torch.cuda.device_count()))
    index = torch.device(device).index or 0
    free, total = torch.cuda.mem_get_info(index)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(index))
    return min(free, allowed - torch.cuda.memory_reserved(index))


class LocalBackend:
    def __init__(self, module: Any, dtype: str, device: str, spare_bytes: int) -> None:
        self.module = module
        self.model = nnsight.NNsight(module)
        self.device = device
        self._widened = device == "cpu" and not has_native(dtype)
        self.limits = sized_for(dtype, spare_bytes, accelerator=device != "cpu")

    @classmethod
    def load(cls, checkpoint: Checkpoint, dtype: str, device: str) -> LocalBackend:
        before = free_bytes(device)
        weights = weight_bytes(checkpoint.architecture, dtype)
        if device != SHARDED and weights > before:
            raise KvspliceError(
                f"{checkpoint.name} needs {weights / GIB:.1f} GiB in {dtype}, and {device} has "
                f"{before / GIB:.1f} GiB free. Use a smaller model, or --remote."
            )
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False
        try:
            module, report = model_class(checkpoint.config).from_pretrained(
                checkpoint.name,
                revision=checkpoint.hub_revision,
                dtype=getattr(torch, dtype),
                device_map=device,
                attn_implementation=checkpoint.architecture.attention,
                output_loading_info=True,
            )
        except Exception as error:  # safetensors, the hub and torch each have their own error classes
            raise KvspliceError(f"Cannot load the weights of {checkpoint.name}: {first_line(error)}") from error
        if missing := sorted(report["missing_keys"]):
            raise KvspliceError(f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
        # On a CPU the weights are mapped from disk, so they do not show as used memory.
        spare = min(before - weights, CPU_WORKING_MEMORY) if device == "cpu" else free_bytes(device)
        return cls(module.eval().requires_grad_(False), dtype, device, spare)

    def execute(self, job: Job, listener: Listener = SILENT) -> Output:
        kernels = WidenedProducts() if self._widened else nullcontext()
        try:
            with torch.inference_mode(), kernels, self._reporting_progress(job, listener):
                return splice.execute(self.model, job)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
        # Outside the handler, whose traceback would keep the failed job's tensors alive.
        gc.collect()
        torch.cuda.empty_cache()
        raise JobTooLarge(f"{self.device} ran out of memory.")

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
        on_one_gpu = self.device.startswith("cuda")
        return {
            "backend": "local",
            "device": torch.cuda.get_device_name(self.device) if on_one_gpu else self.device,
            "kernels": "widened to float32" if self._widened else "default",
            "versions": {name: version(name) for name in ("torch", "transformers", "nnsight")},
        }
