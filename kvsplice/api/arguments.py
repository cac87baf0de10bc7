"""Reads the arguments of public calls, and refuses by name one that could be misread."""

from __future__ import annotations

import inspect
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

import numpy as np

from kvsplice.interventions.errors import KvspliceError

Indices = int | Iterable[int] | None
"""One number, several, or a mask with a boolean for each. None stands for all."""
Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

# By annotation, what it is called and which values it takes.
_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "None": ("None", lambda value: value is None),
    "bool": ("True or False", lambda value: isinstance(value, bool | np.bool_ | Integral)),
    "int": ("a whole number", lambda value: isinstance(_plain(value), Integral) and not _is_boolean(value)),
    "float": ("a number", lambda value: isinstance(_plain(value), Real)),
    "str": ("a text", lambda value: isinstance(value, str)),
    "Path": ("a path", lambda value: isinstance(value, os.PathLike)),
}


def checked(call: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """`call`, refusing a value of the wrong kind for each parameter that is annotated as a text, number or path."""
    signature = inspect.signature(call)
    annotated = {name: str(parameter.annotation).split(" | ") for name, parameter in signature.parameters.items()}
    kinds = {name: [_KINDS[part] for part in parts] for name, parts in annotated.items() if {*parts} <= {*_KINDS}}

    @wraps(call)
    def with_checks(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if name in kinds and not any(takes(value) for _, takes in kinds[name]):
                wanted = " or ".join(words for words, _ in kinds[name])
                raise KvspliceError(
                    f"In {call.__name__}, {name} must be {wanted}, and is of type {type(value).__name__}."
                )
        return call(*args, **kwargs)

    return with_checks


def indices(chosen: Indices, what: str, count: int) -> tuple[int, ...] | None:
    """The numbers that `chosen` selects among `count` things called `what`, sorted. None stands for all."""
    return None if chosen is None else tuple(sorted(set(_numbers(chosen, what, count))))


def in_given_order(chosen: Indices | slice, what: str, count: int, owner: str) -> Sequence[int]:
    """The places that `chosen` selects among `count` things that `owner` has. A negative one counts from the end."""
    if isinstance(chosen, slice):
        return range(count)[chosen]
    numbers = _numbers(chosen, f"{what}s", count)
    for number in numbers:
        if not -count <= number < count:
            raise KvspliceError(f"{owner} has no {what} {number}: it has {count}.")
    return [number % count for number in numbers]


def _numbers(chosen: Any, what: str, count: int) -> list[int]:
    # A column of `tokens()` may have been sorted, and a mask goes by position.
    is_column = getattr(getattr(chosen, "index", None), "name", None) == "position"
    given = _plain(chosen.sort_index() if is_column and str(chosen.dtype).startswith("bool") else chosen)
    values = [_plain(value) for value in given] if isinstance(given, Iterable) else [given]
    # A comparison of a pandas column gives NA where the column has no value, and such a row is not chosen.
    if str(getattr(chosen, "dtype", "")) == "boolean":
        values = [value is True for value in values]
    if isinstance(given, Iterable) and values and all(map(_is_boolean, values)):
        if len(values) != count:
            raise KvspliceError(f"This mask has {len(values)} entries, and there are {count} {what}.")
        return [index for index, is_chosen in enumerate(values) if is_chosen]
    if not all(isinstance(value, Integral) and not _is_boolean(value) for value in values):
        raise KvspliceError(
            f"{what.capitalize()} are whole numbers, such as 3 or range(8, 16), or a mask with True or False for each."
        )
    if len(values) == count > 2 and set(values) <= {0, 1}:
        raise KvspliceError(f"This may be a mask of 0 and 1 over the {what}. Give it as True and False.")
    return list(map(operator.index, values))


def _plain(value: Any) -> Any:
    """An array, a tensor or one of their scalars, as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_boolean(value: Any) -> bool:
    return isinstance(_plain(value), bool)
