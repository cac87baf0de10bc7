"""Counts the bytes that would cross the socket of NDIF's sandbox, by copying what each trace gives and takes."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from kvsplice.interventions.backends.local import LocalBackend
from kvsplice.interventions.engine import Engine
from kvsplice.interventions.models.checkpoint import Checkpoint
from kvsplice.interventions.queries import Generate
from kvsplice.interventions.states import State

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def behind(module: Any, deliver: Callable[..., Arguments], collect: Callable[[Any], Any] = lambda x: x) -> Any:
    """`module`, whose calls from outside get `deliver(args, kwargs)` and return `collect(output)`.

    The passes within a call of `generate` stay on the model's side.
    """
    generate, inside = module.generate, False

    def generating(*args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        args, kwargs = deliver(args, kwargs)
        inside = True
        try:
            return collect(generate(*args, **kwargs))
        finally:
            inside = False

    module.generate = generating
    module.register_forward_pre_hook(
        lambda _, *given: None if inside else deliver(*given), with_kwargs=True, prepend=True
    )
    module.register_forward_hook(lambda _, __, output: None if inside else collect(output))
    return module


class Socket:
    """An engine on a model of its own, and the bytes that have `crossed` to and from that model."""

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        backend = LocalBackend.load(checkpoint, dtype, "cpu")
        behind(backend.module, lambda *given: self._copy(given), self._copy)
        self.engine = Engine(checkpoint.architecture, backend)
        self.crossed = 0

    def bytes_per_token(self, context: int, tokens: int = 8) -> float:
        """What a generation costs for each token more, after `context` tokens."""
        state, totals = State(tuple(10 + index % 50 for index in range(context))), []
        # The first job also finds the layout of the cache.
        self.engine.run([Generate(state, 1, ())])
        for length in (tokens, 2 * tokens):
            self.crossed = 0
            self.engine.run([Generate(state, length, ())])
            totals.append(self.crossed)
        return (totals[1] - totals[0]) / tokens

    def _copy(self, value: Any) -> Any:
        sent = pickle.dumps(value)
        self.crossed += len(sent)
        return pickle.loads(sent)
