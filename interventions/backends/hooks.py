"""The user's own code in a model: forward hooks, and forward methods that no library wrote.

Such code takes a pass for one conversation, so a model that has any is never given a packed pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from kvsplice.interventions.private import HookTable, forward_methods, global_hook_tables, hook_tables

# Their modules treat every token of a pass alike.
_LIBRARIES = frozenset(
    {
        "torch",
        "transformers",
        "accelerate",
        "kernels",
        "nnsight",
        "peft",
        "bitsandbytes",
        "torchao",
        "compressed_tensors",
    }
)
EVERY_MODULE = "every module"


class UserHook(NamedTuple):
    path: str
    """The module that it is on, as `named_modules` gives it, or `EVERY_MODULE`."""
    name: str


def user_hooks(model: torch.nn.Module) -> list[UserHook]:
    """The hooks and replaced forward methods that `model` has now."""
    found = [
        UserHook(path, _name(hook))
        for path, table in _tables(model)
        for hook in table.values()
        if not _is_transformers_own(hook)
    ]
    for path, part in model.named_modules():
        found += [UserHook(path, _name(code)) for code in forward_methods(part) if _package(code) not in _LIBRARIES]
    return found


@contextmanager
def removing_new_hooks(model: torch.nn.Module) -> Iterator[list[str]]:
    """Takes off the hooks that are put on and left. Afterwards, the list that it gives has their names."""
    earlier, left = {key for _, table in _tables(model) for key in table}, list[str]()
    try:
        yield left
    finally:
        for _, table in _tables(model):
            for key in [key for key, hook in table.items() if key not in earlier and not _is_transformers_own(hook)]:
                left.append(_name(table.pop(key)))


@contextmanager
def without_user_hooks(model: torch.nn.Module) -> Iterator[None]:
    """For passes that the user did not ask for. A replaced forward method cannot be taken off, and stays."""
    with ExitStack() as stack:
        for _, table in _tables(model):
            if keys := [key for key, hook in table.items() if not _is_transformers_own(hook)]:
                stack.callback(_put_back, table, dict(table))
                for key in keys:
                    del table[key]
        yield


def _put_back(table: HookTable, earlier: HookTable) -> None:
    """In their old order, and before any that transformers has added since."""
    whole = {**earlier, **table}
    table.clear()
    table.update(whole)


def _tables(model: torch.nn.Module) -> Iterator[tuple[str, HookTable]]:
    for table in global_hook_tables():
        yield EVERY_MODULE, table
    for path, part in model.named_modules():
        for table in hook_tables(part):
            yield path, table


def _is_transformers_own(hook: Callable[..., Any]) -> bool:
    return _package(hook) == "transformers"


def _package(code: Callable[..., Any]) -> str:
    """Where it was written. A function's `__module__` would not do, since `functools.wraps` copies that."""
    while isinstance(code, partial):
        code = code.func
    if hasattr(code, "__globals__"):
        module = code.__globals__.get("__name__", "")
    else:
        module = (code if isinstance(code, type) else type(code)).__module__
    return str(module).partition(".")[0]


def _name(code: Callable[..., Any]) -> str:
    return str(getattr(code, "__qualname__", type(code).__name__))
