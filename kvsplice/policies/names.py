"""Reads policies from what a user calls them, and knows what their stored labels mean."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.models.architecture import Architecture
from kvsplice.policies.built_in import BUILT_IN, KeepAll, KeepDownstream, LlamaCpp, Prefix, Recompute, Window
from kvsplice.policies.policy import Policy
from kvsplice.user_code import load_file

Named = str | Policy | type[Policy]
"""A label such as `window:8`, a class in a file such as `mine.py:Name:8`, or the policy itself."""

RECOMPUTE, PREFIX, KEEP_ALL, KEEP_DOWNSTREAM = Recompute.name, Prefix.name, KeepAll.name, KeepDownstream.name
# These never keep a stale token.
EXACT = (RECOMPUTE, PREFIX)
# What servers run: vLLM's and SGLang's rule, llama.cpp's at a small size and at that of its presets, and LMCache's.
DEFAULT_POLICIES = (PREFIX, "llama.cpp:16", "llama.cpp:256", "chunks:16", "keep-recurrent")
MAX_POLICIES = 64

_IN_A_FILE = re.compile(r"(?P<file>.+\.py):(?P<name>\w+)(?P<values>(?::[^:]+)*)")
_LABEL = re.compile(r"[A-Za-z][\w.-]{0,39}(:[\w.+-]{1,40})*", re.ASCII)


def read_policies(named: Iterable[Named]) -> list[Policy]:
    """Labels may be joined by commas. The reference always comes first."""
    policies: dict[str, Policy] = {RECOMPUTE: Recompute()}
    for count, policy in enumerate(map(read_policy, _each(named)), 2):
        if count > MAX_POLICIES:
            raise KvspliceError(f"That is more than the limit of {MAX_POLICIES} policies.")
        if policies.setdefault(policy.label, policy).rule != policy.rule:
            raise KvspliceError(f"Two different policies are called {policy.label}. Give one another name.")
    return list(policies.values())


def read_policy(named: Named) -> Policy:
    if isinstance(named, str):
        in_a_file = _IN_A_FILE.fullmatch(named.strip())
        policy = _from_file(*in_a_file.groups()) if in_a_file else _built_in(named)
    elif isinstance(named, type) and issubclass(named, Policy):
        policy = _with_values(named, [])
    elif isinstance(named, Policy):
        policy = named
    else:
        raise KvspliceError(f"A policy is a name or a kvsplice.Policy, and this is a {type(named).__name__}.")
    if not policy.is_built_in:
        _require_storable(policy)
    return policy


def policies_for(
    model: Architecture, named: Iterable[Named] | None, usual: Iterable[str] = DEFAULT_POLICIES
) -> list[Policy]:
    """Those that were `named`, or else the `usual` ones that have a meaning on this model."""
    if named is None:
        return [policy for policy in read_policies(usual) if not policy.obstacle(model)]
    return [policy_for(model, policy) for policy in read_policies(named)]


def policy_for(model: Architecture, named: Named) -> Policy:
    """Refuses one that has no meaning on this model."""
    policy = read_policy(named)
    if obstacle := policy.obstacle(model):
        raise KvspliceError(f"The policy {policy.label} cannot be simulated: {obstacle}.")
    return policy


def is_switched_off(policy: Policy, model: Architecture) -> bool:
    return isinstance(policy, LlamaCpp) and policy.is_switched_off(model)


def has_one_meaning(label: str) -> bool:
    """Whether a stored label alone says how its rows were made."""
    return label.partition(":")[0] in BUILT_IN and not _built_in(label).rule


def window_of(label: str) -> int | None:
    """How many tokens a policy recomputes after each edit, if it is of that kind."""
    name, _, size = label.partition(":")
    return 0 if label == KEEP_DOWNSTREAM else int(size) if name == Window.name else None


def policy_order(label: str) -> tuple[int, str, int, str]:
    """A key that sorts labels by kind, and then by size. Users' own come last."""
    name, _, size = label.partition(":")
    return [*BUILT_IN, name].index(name), name, int(size) if size.isdecimal() else 0, size


def _each(named: Iterable[Named]) -> Iterator[Named]:
    for given in named:
        yield from given.split(",") if isinstance(given, str) else [given]


def _built_in(text: str) -> Policy:
    label = text.replace(" ", "").lower()
    name, *values = label.split(":")
    kind = BUILT_IN.get(name)
    if not kind or len(values) != len(kind.model_fields) or not all(re.fullmatch("[0-9]{1,6}", v) for v in values):
        usages = (":".join([name, *map(str.upper, kind.model_fields)]) for name, kind in BUILT_IN.items())
        raise KvspliceError(f"Unknown policy {label!r}: use {', '.join(usages)}, or file.py:Name for your own.")
    return _with_values(kind, values)


def _from_file(file: str, name: str, values: str) -> Policy:
    path = Path(file).expanduser()
    if not path.is_file():
        raise KvspliceError(f"The policy's file {path} does not exist.")
    kind = getattr(load_file(path), name, None)
    if not (isinstance(kind, type) and issubclass(kind, Policy)):
        raise KvspliceError(f"{path} has no subclass of kvsplice.Policy that is called {name}.")
    return _with_values(kind, values.split(":")[1:])


def _with_values(kind: type[Policy], values: Sequence[str]) -> Policy:
    """`values` are for its first parameters, in their order."""
    if kind.__abstractmethods__:
        raise KvspliceError(f"The policy {kind.__name__} has no method serve(self, cache, request).")
    try:
        return kind(*values)
    except TypeError as error:
        raise KvspliceError(f"The policy {kind.name} cannot be made from these values: {error}.") from None


def _require_storable(policy: Policy) -> None:
    if policy.name.lower() in BUILT_IN:
        raise KvspliceError(f"A built-in policy is called {policy.name}. Give yours another name.")
    are_plain = all(value is None or isinstance(value, str | int | float) for _, value in policy)
    if not (are_plain and _LABEL.fullmatch(policy.label)):
        raise KvspliceError(
            f"The policy {type(policy).__name__} would be stored as {policy.label[:80]!r}. Its name and each of its "
            "parameters must be a number, a boolean or one word of at most 40 letters."
        )
