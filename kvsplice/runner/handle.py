"""A model, local or remote, whose weights load only when something has to be measured."""

from __future__ import annotations

import hashlib
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from kvsplice.interventions.backends.ndif.limits import remote_limits
from kvsplice.interventions.checks import measure_splice
from kvsplice.interventions.engine import Backend, Engine
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import DTYPE_BYTES, GIB, Limits
from kvsplice.interventions.models.chat import Chat
from kvsplice.interventions.models.checkpoint import Checkpoint, open_checkpoint
from kvsplice.interventions.spelling import settle_spelling
from kvsplice.prereg.tolerances import read_tolerances
from kvsplice.provenance import engine_digest, now
from kvsplice.runner.progress import step
from kvsplice.runner.remembered import Remembered, admit_once
from kvsplice.store.manifest import CheckRecord

STUDY_MODEL = "Qwen/Qwen3-8B"
MIDDLE_MODEL = "ibm-granite/granite-3.3-2b-instruct"
"""The smallest that is known to pass most of the study's controls."""
SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_PARAMETERS = {STUDY_MODEL: 8.19e9, MIDDLE_MODEL: 2.53e9}
# What batches need beside the weights.
_WORKING_BYTES = 2.7 * GIB


@dataclass(frozen=True)
class ModelOptions:
    """Which model to use, and where. `max_memory` is in GiB, weights included."""

    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    device: str | None = None
    layout: str = "as-generated"
    remote: bool = False
    host: str | None = None
    max_memory: float | None = None

    def vet(self) -> None:
        """Refuse options that do not go together."""
        if self.remote and not self.model:
            raise KvspliceError("--remote needs --model, since servers differ in what they host.")
        if self.remote and (self.device or self.max_memory):
            raise KvspliceError("--device and --max-memory are for local runs: with --remote the server decides.")
        if self.host and not self.remote:
            raise KvspliceError("--host needs --remote.")
        if self.dtype not in (None, *DTYPE_BYTES):
            raise KvspliceError(f"Unknown dtype {self.dtype!r}: use {', '.join(DTYPE_BYTES)}.")

    @property
    def cap(self) -> int | None:
        """`max_memory` in bytes."""
        return math.ceil(self.max_memory * GIB) if self.max_memory else None

    def choose_model(self) -> tuple[str, str]:
        """The model's name, and why it was chosen."""
        if self.model:
            return os.path.expanduser(self.model), "as asked"
        from kvsplice.interventions.backends.devices import default_dtype, free_bytes, resolve_device

        device = resolve_device(self.device)
        free = min(free_bytes(device), self.cap or math.inf)
        most_parameters = (free - _WORKING_BYTES) / DTYPE_BYTES[self.dtype or default_dtype(device)]
        if device != "cpu" and _PARAMETERS[STUDY_MODEL] <= most_parameters:
            return STUDY_MODEL, "the study's model, which the GPU memory holds"
        if _PARAMETERS[MIDDLE_MODEL] <= most_parameters:
            return MIDDLE_MODEL, f"the default without a large GPU; the study used {STUDY_MODEL}"
        return SMALL_MODEL, f"{free / GIB:.0f} GiB cannot hold {MIDDLE_MODEL}; this one needs --readout words"


class ModelHandle:
    """A model whose weights load when its engine is first used.

    `dtype` may be settled by `adopt_dtype` until the engine is first used. With `anew`, no remembered proof or check
    is relied on.
    """

    may_change = False
    """Whether the user can alter the model between calls."""

    def __init__(
        self,
        options: ModelOptions,
        name: str | None = None,
        checkpoint: Checkpoint | None = None,
        *,
        anew: bool = False,
    ) -> None:
        options.vet()
        self.options, self._anew = options, anew
        self.checkpoint = checkpoint or open_checkpoint(
            name or options.choose_model()[0], options.revision, partial(admit_once, anew=anew)
        )
        self.chat = Chat(self.checkpoint, options.layout)
        self._dtype = options.dtype
        self._checks: CheckRecord | None = None

    def adopt_dtype(self, dtype: str) -> None:
        """The default depends on the hardware, so an existing folder's dtype comes before it."""
        if "engine" not in vars(self):
            self._dtype = self._dtype or dtype

    @property
    def dtype(self) -> str:
        if self.options.remote:
            return self.engine.limits.dtype
        from kvsplice.interventions.backends.devices import default_dtype

        return self._dtype or default_dtype(self._device)

    def identity(self, dtype: str) -> dict[str, Any]:
        # A run that read its answers before the template's header is another run.
        laid_out = self.chat.template and self.chat.template + self.chat.answer_header
        return {
            "model": self.checkpoint.name,
            "revision": self.checkpoint.revision,
            "dtype": dtype,
            "template_hash": hashlib.sha256(laid_out.encode()).hexdigest(),
        }

    def former_revision(self) -> str:
        """What a stored folder may know this model by. Another model can have the same."""
        return self.checkpoint.former_revision()

    @property
    def is_hooked(self) -> bool:
        """Whether the user's own code runs in the model. No identity can tell what that code does."""
        return False

    def model_stamp(self) -> object:
        """Equal at two moments only if the model computes the same at both."""
        return None

    def part_names(self) -> dict[int, str]:
        """By `id`, the name of each module and weight that the user's own code can reach."""
        return {}

    @contextmanager
    def left_as_found(self, what: str) -> Iterator[None]:
        """Refuses the user's code, called `what`, if it leaves the model changed."""
        yield

    @property
    def planned_limits(self) -> Limits:
        """What a run would be sized to, found without loading weights or calling a server."""
        if self.options.remote:
            return remote_limits(self.checkpoint.architecture, self._dtype or "bfloat16")
        from kvsplice.interventions.backends.local import local_limits

        return local_limits(self.checkpoint, self.dtype, self._device, self.options.cap)

    @cached_property
    def engine(self) -> Engine:
        engine = Engine(self.checkpoint.architecture, self._remote() if self.options.remote else self._local())
        settle_spelling(engine, self.chat)
        return engine

    @cached_property
    def setup(self) -> dict[str, Any]:
        """All that the splice checks depend on, beside the model."""
        backend = self.engine.backend.describe()
        spelling = "spaced" if self.chat.spaced_answers else "template"
        return {**backend, "splice": engine_digest(), "answer_spelling": spelling}

    def checks(self, *, shown: bool = False) -> CheckRecord:
        """The splice checks on this setup. They are run once, and a pass is remembered for later processes."""
        if self._checks is None:
            remembered = self._remembered_checks()
            if remembered and self._anew:
                remembered.forget()
            earlier = remembered.recall() if remembered and not self._anew else None
            self._checks = earlier if earlier and self._passes(earlier.measured) else self._run_checks(shown)
            if remembered and self._checks.passed and self._checks is not earlier:
                remembered.keep(self._checks)
        return self._checks

    def _remembered_checks(self) -> Remembered[CheckRecord] | None:
        """None where we cannot tell that the model is the same: the user may edit theirs, and a server its hardware."""
        if self.may_change or self.options.remote:
            return None
        from kvsplice.interventions.backends.devices import hardware

        conditions = (self.setup, self.identity(self.dtype), self.options.layout, hardware(self._device))
        return Remembered(CheckRecord, self.checkpoint.config, *conditions)

    def _run_checks(self, shown: bool) -> CheckRecord:
        engine, started = self.engine, time.monotonic()
        with step("splice checks", 1, shown=shown) as progress:
            measured = measure_splice(engine, self.chat, progress.listener.counting(0))
            progress.advance(1)
        passed, seconds = self._passes(measured), time.monotonic() - started
        return CheckRecord(setup=self.setup, measured=measured, passed=passed, seconds=seconds, taken=now())

    def _passes(self, measured: dict[str, float]) -> bool:
        return all(row.passed for row in read_tolerances().judge(measured, self.dtype))

    @cached_property
    def _device(self) -> str:
        from kvsplice.interventions.backends.devices import resolve_device

        return resolve_device(self.options.device)

    def _remote(self) -> Backend:
        from kvsplice.interventions.backends.ndif.backend import RemoteBackend

        with step("reaching the server", 1) as progress:
            backend = RemoteBackend.connect(self.checkpoint, self.options.host, progress.status)
            progress.advance(1)
        if self.options.dtype not in (None, backend.limits.dtype):
            raise KvspliceError(f"The server runs this model in {backend.limits.dtype}. Leave out --dtype.")
        return backend

    def _local(self) -> Backend:
        from kvsplice.interventions.backends.local import LocalBackend

        self._dtype = self.dtype
        backend = LocalBackend.load(self.checkpoint, self._dtype, self._device, self.options.cap)
        if self.checkpoint.revision_now() != self.checkpoint.revision:
            raise KvspliceError(f"The files of {self.checkpoint.name} changed while it was being opened. Try again.")
        return backend


class BorrowedHandle(ModelHandle):
    """A model that the user has loaded, and may edit or hook between calls."""

    may_change = True

    def __init__(self, model: Any, tokenizer: Any, layout: str) -> None:
        from kvsplice.interventions.backends.local import BorrowedBackend
        from kvsplice.interventions.models.in_memory import open_in_memory

        module, checkpoint = open_in_memory(model, tokenizer)
        self._backend = BorrowedBackend(module, checkpoint.architecture)
        options = ModelOptions(checkpoint.name, dtype=self._backend.limits.dtype, layout=layout)
        super().__init__(options, checkpoint=checkpoint)

    def identity(self, dtype: str) -> dict[str, Any]:
        """Read anew each time. If the model has changed, the splice checks no longer vouch for it."""
        from kvsplice.interventions.models.in_memory import current_revision

        revision = current_revision(self._backend.module, self.checkpoint.tokenizer, self.checkpoint.eos_ids)
        if revision != self.checkpoint.revision:
            self.checkpoint, self._checks = replace(self.checkpoint, revision=revision), None
        return super().identity(dtype)

    def former_revision(self) -> str:
        from kvsplice.interventions.models.in_memory import former_revision

        return former_revision(self._backend.module, self.checkpoint.tokenizer)

    @property
    def is_hooked(self) -> bool:
        return self._backend.is_hooked()

    def model_stamp(self) -> object:
        from kvsplice.interventions.models.in_memory import checksum

        # A hook may do something else at every call.
        return object() if self.is_hooked else checksum(self._backend.module)

    def part_names(self) -> dict[int, str]:
        module = self._backend.module
        return {id(part): name for name, part in (*module.named_modules(), *module.named_parameters())}

    @contextmanager
    def left_as_found(self, what: str) -> Iterator[None]:
        from kvsplice.interventions.backends.hooks import removing_new_hooks, user_hooks
        from kvsplice.interventions.models.in_memory import checksum

        module = self._backend.module
        found = user_hooks(module), checksum(module)
        with removing_new_hooks(module) as left:
            yield
        if left:
            raise KvspliceError(
                f"{what} left a hook on the model ({left[0]}), which has now been taken off. Every other cell would "
                "have met it. Put it on as `with module.register_forward_hook(…):` does."
            )
        if (user_hooks(module), checksum(module)) != found:
            raise KvspliceError(
                f"{what} changed the model's weights, methods or hooks, and they are still changed. Load the model "
                "again, and have the function undo its change before it returns."
            )

    @property
    def planned_limits(self) -> Limits:
        return self._backend.limits

    @cached_property
    def engine(self) -> Engine:
        engine = Engine(self.checkpoint.architecture, self._backend, self._backend.is_hooked)
        with self._backend.unobserved():
            settle_spelling(engine, self.chat)
        return engine

    def _run_checks(self, shown: bool) -> CheckRecord:
        """They compare passes of different shapes, on which a hook may rightly differ."""
        with self._backend.unobserved():
            return super()._run_checks(shown)
