"""Kernels from other packages, which transformers runs in place of its own code wherever they are installed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import packages_distributions, version
from typing import Any, NamedTuple

import torch
from kvsplice.interventions.private import replaced_by_a_kernel


class OptionalKernel(NamedTuple):
    """A function of a model's that another package has taken over."""

    home: Any
    """The Python module from which the model's layers take the function."""
    name: str
    package: str
    plain: Callable[..., Any]
    """transformers' own version, in torch."""


def optional_kernels(model: torch.nn.Module) -> list[OptionalKernel]:
    names = {type(part).__module__ for part in model.modules()}
    homes = [sys.modules[name] for name in sorted(names) if name.startswith("transformers.models.")]
    return [
        OptionalKernel(home, name, *found)
        for home in homes
        for name, function in vars(home).items()
        if (found := replaced_by_a_kernel(function))
    ]


def describe_kernels(kernels: list[OptionalKernel]) -> list[str]:
    """Each package's name and version."""
    distributions = packages_distributions() if kernels else {}
    names = {name for kernel in kernels for name in distributions.get(kernel.package, ())}
    unnamed = {kernel.package for kernel in kernels if kernel.package not in distributions}
    return sorted([*(f"{name} {version(name)}" for name in names), *unnamed])


@contextmanager
def without_kernels(kernels: list[OptionalKernel]) -> Iterator[None]:
    """They cannot take a CPU's tensors, and Triton's multiply float32 in TF32."""
    with ExitStack() as stack:
        for home, name, _, plain in kernels:
            stack.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, plain)
        yield
