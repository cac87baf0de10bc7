"""Runs jobs on this machine's CPU or GPUs, on a model that kvsplice loads or on one that the user lends it."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import Any

import nnsight
import torch
from kvsplice.interventions.backends import devices
from kvsplice.interventions.backends.cpu_kernels import describe_products, products_for, uses_onednn
from kvsplice.interventions.backends.delta_rule import defining_delta_rule, faster_delta_rule
from kvsplice.interventions.backends.devices import SHARDED, free_bytes, spare_bytes
from kvsplice.interventions.backends.gradients import log_odds_gradients
from kvsplice.interventions.backends.hooks import EVERY_MODULE, user_hooks, without_user_hooks
from kvsplice.interventions.backends.last_layer import last_mlp, only_where_read
from kvsplice.interventions.backends.optional_kernels import describe_kernels, optional_kernels, without_kernels
from kvsplice.interventions.backends.packed_weights import pack_weights, packed_bytes
from kvsplice.interventions.backends.root import traced_as_a_whole
from kvsplice.interventions.backends.weights import load_weights
from kvsplice.interventions.effect_maps import Question
from kvsplice.interventions.engine import SILENT, Listener
from kvsplice.interventions.errors import JobTooLarge, KvspliceError
from kvsplice.interventions.execution import interpreter
from kvsplice.interventions.execution.layout import find_layout
from kvsplice.interventions.execution.state import CacheLayout
from kvsplice.interventions.job import Job, Output
from kvsplice.interventions.limits import DTYPE_BYTES, GIB, Limits, brief_on_a_cpu, sized_for
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.interventions.models.checkpoint import Checkpoint
from kvsplice.interventions.private import NNSIGHT_STATE, attending_by

# The mode, and what nnsight installs on every module that it wraps.
_TOUCHED = ("training", "forward", NNSIGHT_STATE)


def local_limits(checkpoint: Checkpoint, dtype: str, device: str, cap: int | None = None) -> Limits:
    """What `LocalBackend.load` would size jobs to. A `cap` is taken at its word, so as to plan for another machine."""
    spare = devices.spare_bytes(device, cap or devices.free_bytes(device), checkpoint.weight_bytes(dtype))
    limits = _limits(dtype, device, spare, checkpoint.architecture.parameters, is_own=True)
    return replace(limits, job_tokens=Limits.job_tokens, filled_rows=Limits.filled_rows) if cap else limits


def _limits(dtype: str, device: str, spare_bytes: int, parameters: int, *, is_own: bool) -> Limits:
    """`is_own` says that nobody else has the model, so that what has been computed from its weights stays true."""
    packs = is_own and device == "cpu" and uses_onednn(dtype)
    packed = packed_bytes(parameters * DTYPE_BYTES[dtype], spare_bytes) if packs else 0
    limits = sized_for(dtype, spare_bytes - packed, accelerator=device != "cpu")
    limits = replace(limits, keeps_tokens=is_own, packed_bytes=packed)
    return brief_on_a_cpu(limits, parameters, torch.get_num_threads()) if device == "cpu" else limits


class LocalBackend:
    """A model on this machine.

    Given `cached_layers`, the number of layers that keep K/V, passes skip the last MLP where no logits are read.
    """

    is_own = True
    """Whether nobody else has the model, and so nobody can change it."""

    def __init__(self, module: Any, dtype: str, device: str, spare_bytes: int, cached_layers: int = 0) -> None:
        self.module = module
        self.device = device
        self._cached_layers = cached_layers
        self._last_mlp = last_mlp(module) if cached_layers and device == "cpu" else None
        self._delta_rules = defining_delta_rule(module) if device == "cpu" else []
        self._kernels = optional_kernels(module)
        self._uses_kernels = device not in ("cpu", "mps") and dtype != "float32"
        self.limits = _limits(dtype, device, spare_bytes, module.num_parameters(), is_own=self.is_own)
        self._packed = pack_weights(module) if self.limits.packed_bytes else {}
        self._layout: CacheLayout | None = None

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
        architecture = checkpoint.architecture
        return cls(module, dtype, device, spare, 0 if architecture.mixers else architecture.layers)

    def execute(self, job: Job, listener: Listener = SILENT) -> Output:
        try:
            with (
                self._ready_model(whole_tree=bool(job["mixers"])) as model,
                self._kernels_for(job),
                self._reporting_progress(job, listener),
            ):
                if self._layout is None:
                    with self.unobserved():
                        self._layout = find_layout(model, job["mixers"])
                return interpreter.execute(model, job, listener.on_output, self.unobserved, self._layout)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback would keep the failed job's tensors alive.
        gc.collect()
        (torch.mps if self.device == "mps" else torch.cuda).empty_cache()
        raise JobTooLarge(f"{self.device} ran out of memory.")

    @contextmanager
    def _kernels_for(self, job: Job) -> Iterator[None]:
        """Puts in place the kernels and settings that a job computes with."""
        with ExitStack() as stack:
            if job["reads_attention"]:
                stack.enter_context(attending_by(self.module, "eager"))
            stack.enter_context(full_precision())
            stack.enter_context(without_cudnn_attention())
            if self.device == "cpu":
                stack.enter_context(products_for(self.limits.dtype, self._packed))
            if self._last_mlp:
                stack.enter_context(only_where_read(self.module, self._last_mlp, self._cached_layers))
            if not self._uses_kernels:
                stack.enter_context(without_kernels(self._kernels))
            stack.enter_context(faster_delta_rule(self._delta_rules))
            yield

    def gradients(
        self, cache: list[list[torch.Tensor]], question: Question, cache_name: str
    ) -> list[list[torch.Tensor]]:
        """With torch's own kernels, since ours have no backward pass."""
        with (
            self._ready_model(whole_tree=False),
            attending_by(self.module, "eager"),
            full_precision(),
            without_kernels(self._kernels),
        ):
            return log_odds_gradients(self.module, cache, question, cache_name)

    def unobserved(self) -> AbstractContextManager[None]:
        """Around passes that are the engine's own business, and that no hook of the user's may see."""
        return nullcontext()

    @contextmanager
    def _ready_model(self, *, whole_tree: bool) -> Iterator[Any]:
        """The nnsight model, for the length of one job. Only with `whole_tree` can a trace reach inside it."""
        with torch.inference_mode():
            yield self._whole_tree if whole_tree else self._root

    @cached_property
    def _whole_tree(self) -> Any:
        return nnsight.NNsight(self.module)

    @cached_property
    def _root(self) -> Any:
        return traced_as_a_whole(self.module)

    def _reporting_progress(self, job: Job, listener: Listener) -> Any:
        """Counts tokens as they enter the model, supposing that a generation ends half-way to its cap."""
        prefilled = sum(len(step["ids"]) for step in job["steps"] if step["op"] == "prefill")
        most_decoded = sum(row["max_steps"] for step in job["steps"] if step["op"] == "decode" for row in step["rows"])
        expected = 1 + prefilled + most_decoded / 2
        done = 0

        def count(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
            nonlocal done
            listener.on_progress(min(done / expected, 0.99))
            done += inputs[0].numel()

        return self.module.get_input_embeddings().register_forward_pre_hook(count)

    def describe(self) -> dict[str, Any]:
        return {
            "backend": "local",
            "device": devices.device_name(self.device),
            "kernels": ", ".join(self._kernels_in_use()) or "default",
            "versions": {name: version(name) for name in ("torch", "transformers", "nnsight")},
        }

    def _kernels_in_use(self) -> Iterator[str]:
        if self.device == "cpu":
            yield describe_products(self.limits.dtype)
        if self._packed:
            yield "packed weights"
        if self._uses_kernels:
            yield from describe_kernels(self._kernels)
        if getattr(self.module, "use_kernels", False) and self.device != "cpu":
            yield "kernels from the hub"
        if self._delta_rules:
            yield "own delta rule"
        if self._last_mlp:
            yield "last MLP only where read"


class BorrowedBackend(LocalBackend):
    """A model that the user owns, and gets back unchanged after each job."""

    is_own = False

    def __init__(self, module: Any, architecture: Architecture) -> None:
        dtype, device = str(module.dtype).removeprefix("torch."), _device_of(module)
        if dtype not in DTYPE_BYTES:
            raise KvspliceError(f"The model computes in {dtype}: use {', '.join(DTYPE_BYTES)}.")
        super().__init__(module, dtype, device, spare_bytes(device, free_bytes(device), weights=0))
        self._architecture = architecture
        self._placement: set[object] = set()

    def is_hooked(self) -> bool:
        """Whether the user's own code runs in the model now. Refuses a hook that no job can honour."""
        hooks = user_hooks(self.module)
        for mixer in self._architecture.mixers.values():
            for path, name in hooks:
                if path == EVERY_MODULE or path.endswith(f".{mixer['norm']}") or f".{mixer['path']}." in f"{path}.":
                    raise KvspliceError(
                        f"The hook {name} on {path} is inside a recurrent layer, which kvsplice runs apart from the "
                        "pass. Put it on the decoder layer, or on a module with attention."
                    )
        return bool(hooks)

    def unobserved(self) -> AbstractContextManager[None]:
        return without_user_hooks(self.module)

    @contextmanager
    def _ready_model(self, *, whole_tree: bool) -> Iterator[Any]:
        # The user may have moved the model, or be running it in another dtype.
        placement: set[object] = {(parameter.device, parameter.dtype) for parameter in self.module.parameters()}
        placement.add(torch.is_autocast_enabled(self.module.device.type))
        if placement != self._placement:
            self._layout, self._placement = None, placement
        # A hooked pass cannot be padded to avoid torch's fault with one K/V head, which eager attention does not have.
        at_fault = self._architecture.has_one_kv_head and user_hooks(self.module)
        # Not in inference mode: a tensor that the model kept from it could not be trained with.
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            for part in (part for part in self.module.modules() if whole_tree or part.training):
                stack.callback(_restore, part, {name: vars(part)[name] for name in _TOUCHED if name in vars(part)})
                part.training = False
            stack.enter_context(attending_by(self.module, "eager" if at_fault else self._architecture.attention))
            yield nnsight.NNsight(self.module) if whole_tree else self._root


def _restore(part: Any, attributes: dict[str, Any]) -> None:
    for name in _TOUCHED:
        vars(part).pop(name, None)
    vars(part).update(attributes)


def _device_of(module: Any) -> str:
    accelerators = {parameter.device for parameter in module.parameters()} - {torch.device("cpu")}
    if len(accelerators) > 1:
        return SHARDED
    device = next(iter(accelerators), torch.device("cpu"))
    return str(device) if device.type == "cuda" else str(device.type)


@contextmanager
def full_precision() -> Iterator[None]:
    """float32 products are computed in float32, not in TF32 or bf16."""
    backends: Any = torch.backends
    by_backend = [(matmul, matmul.fp32_precision) for matmul in (backends.cuda.matmul, backends.mkldnn.matmul)]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:  # torch will not say, once a backend has been set apart from it.
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for matmul, precision in by_backend:
            matmul.fp32_precision = precision


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for every new shape, and a job's shapes change at every step."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)
