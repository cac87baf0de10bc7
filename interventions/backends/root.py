"""An nnsight model of which only the whole can be traced. Wrapping every inner module would slow each pass."""

from __future__ import annotations

from typing import Any

import nnsight
import torch


def traced_as_a_whole(module: Any) -> Any:
    """`module` is a transformers model, on which nothing is installed."""
    return nnsight.NNsight(_Root(module))


class _Root(torch.nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        # In a list, torch and nnsight do not take it for a child.
        self._hidden = [module]

    def __call__(self, **inputs: Any) -> Any:
        """Without torch's hooks, since one that the user has put on every module is meant for their own."""
        return self.forward(**inputs)

    def forward(self, **inputs: Any) -> Any:
        return self._hidden[0](**self._on_device(inputs))

    def generate(self, **inputs: Any) -> Any:
        return self._hidden[0].generate(**self._on_device(inputs))

    def _on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """nnsight would move them to the first parameter's device, and finds none here."""
        device = self._hidden[0].device
        return {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
