"""The handle of a model that the user has loaded, and may go on changing."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from kvsplice.interventions.backends.borrowed import BorrowedBackend
from kvsplice.interventions.engine import Backend
from kvsplice.interventions.limits import Limits
from kvsplice.interventions.models.in_memory import current_revision, open_in_memory
from kvsplice.runner.model_handle import ModelHandle, ModelOptions


class BorrowedHandle(ModelHandle):
    may_change = True

    def __init__(self, model: Any, tokenizer: Any, layout: str) -> None:
        module, checkpoint = open_in_memory(model, tokenizer)
        self._backend = BorrowedBackend(module, checkpoint.architecture.attention)
        options = ModelOptions(checkpoint.name, dtype=self._backend.limits.dtype, layout=layout)
        super().__init__(options, checkpoint=checkpoint)

    def identity(self, dtype: str) -> dict[str, Any]:
        """Read anew each time. If the model has changed, the splice checks no longer vouch for it."""
        revision = current_revision(self._backend.module, self.checkpoint.tokenizer)
        if revision != self.checkpoint.revision:
            self.checkpoint, self._checks = replace(self.checkpoint, revision=revision), None
        return super().identity(dtype)

    @property
    def planned_limits(self) -> Limits:
        return self._backend.limits

    def _local(self) -> Backend:
        return self._backend
