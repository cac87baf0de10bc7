"""A user's own Python: loading it from a file, running it, and telling whether it has changed."""

from __future__ import annotations

import dis
import hashlib
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from kvsplice.interventions.errors import KvspliceError

_LIBRARY_FOLDERS = {Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")}
# What Python and pydantic keep on a class for themselves.
_MACHINERY = re.compile(r"_abc_impl|__\w+__|model_config")


class UsersCodeFailed(KvspliceError):
    """The fault lies in the user's code, and so in no single case or item."""


@contextmanager
def running(what: str) -> Iterator[None]:
    """Around a call of the user's code. What it prints stays out of `--json`, and its `sys.exit(0)` is no pass."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        own = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if _is_users(frame.f_globals)]
        where = f" ({Path(own[-1].f_code.co_filename).name}, in {own[-1].f_code.co_name})" if own else ""
        raise UsersCodeFailed(f"{what} raised {type(error).__name__}: {error}{where}") from error


def load_file(path: Path) -> ModuleType:
    """Run a Python file, which may import those beside it."""
    # Not its own name, which might be that of a library.
    module = sys.modules[f"users_{path.stem}"] = ModuleType(f"users_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.path.append(str(path.resolve().parent))
    with running(f"Loading {path}"):
        # Compiled here, since cached bytecode would hide an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def fingerprint(code: object, known: Mapping[int, str] | None = None) -> str:
    """A hash of what a function or a class computes: its instructions, and the user's code and values that they name.

    It is taken from the code as loaded, since its file may have been edited since. A library's code counts by name,
    and so does each object that is `known` by its `id`.
    """
    digest = hashlib.sha256()
    for part in _described(code, known or {}, {}, frozenset()):
        digest.update(f"{part}\0".encode(errors="backslashreplace"))
    return digest.hexdigest()[:16]


def _described(value: Any, known: Mapping[int, str], enclosing: dict[int, Any], names: Set[str]) -> Iterator[str]:
    """`enclosing` holds the objects that `value` lies in, and `names` are those that the code around it looks up."""
    if value is None or isinstance(value, str | bytes | int | float | complex):
        yield repr(value)
        return
    if id(value) in known or id(value) in enclosing:
        yield known.get(id(value), "itself")
        return
    if isinstance(value, FunctionType):
        names = {instruction.argval for instruction in _lookups(value.__code__)}
    parts = _parts(value, names)
    yield f"{type(value).__name__} of {len(parts)}"
    for part in parts:
        yield from _described(part, known, {**enclosing, id(value): value}, names)


def _parts(value: Any, names: Set[str]) -> list[Any]:
    """What `value` consists of, as far as it decides a result."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, FunctionType | type | ModuleType):
        return _parts_of_code(value, names)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Set):
        return sorted(map(fingerprint, value))
    if isinstance(value, list | tuple):
        return list(value)
    return _parts_of_object(value)


def _parts_of_code(code: FunctionType | type | ModuleType, names: Set[str]) -> list[Any]:
    if isinstance(code, ModuleType):
        return [_named(vars(code), names)] if _is_users(vars(code)) else [code.__name__]
    if isinstance(code, type):
        if not _is_users_class(code):
            return [code.__qualname__]
        own = {name: part for name, part in vars(code).items() if _is_declared(name, part)}
        return [own, code.__bases__]
    if not _is_users(code.__globals__):
        return [code.__qualname__, getattr(code, "__wrapped__", None)]
    lookups = list(_lookups(code.__code__))
    used = {lookup.argval for lookup in lookups if lookup.opname == "LOAD_GLOBAL"}
    imported = [_users_module(lookup.argval) for lookup in lookups if lookup.opname == "IMPORT_NAME"]
    closed_over = []
    for cell in code.__closure__ or ():
        # A variable may not have a value yet.
        with suppress(ValueError):
            closed_over.append(cell.cell_contents)
    return [
        code.__code__,
        code.__defaults__,
        code.__kwdefaults__,
        closed_over,
        _named(code.__globals__, used),
        imported,
    ]


def _users_module(name: str) -> ModuleType | None:
    """One that a function imports when it runs."""
    with suppress(ImportError, ValueError):
        if (spec := find_spec(name)) and spec.origin and _is_users({"__name__": name, "__file__": spec.origin}):
            return import_module(name)
    return None


def _parts_of_object(value: Any) -> list[Any]:
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_csv"):
        return [value.to_csv()]
    if type(value).__module__.startswith("torch") and hasattr(value, "untyped_storage"):
        import torch

        raw = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return [str(value.dtype), list(value.shape), hashlib.sha256(raw).hexdigest()]
    if hasattr(value, "tolist"):
        return [value.tolist()]
    if hasattr(value, "state_dict"):
        # nnsight's stand-in for a module has its path.
        return [type(value), repr(value), getattr(value, "path", None), value.state_dict(), _settings_of(value)]
    if _is_users_class(type(value)) or type(value).__module__ in ("types", "argparse"):
        return [type(value), getattr(value, "__dict__", None)]
    return [re.sub(r" at 0x\w+", "", repr(value))]


def _settings_of(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, str | int | float)}


def _named(namespace: Mapping[str, Any], names: Set[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def _lookups(code: CodeType) -> Iterator[dis.Instruction]:
    """Its instructions that name a global or an attribute, and those of the functions inside it."""
    yield from (instruction for instruction in dis.get_instructions(code) if instruction.opcode in dis.hasname)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _lookups(constant)


def _is_declared(name: str, part: Any) -> bool:
    is_users_method = isinstance(part, FunctionType) and _is_users(part.__globals__)
    return is_users_method or not _MACHINERY.fullmatch(name)


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is None or _is_users(vars(module))


def _is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether a module, given by its globals, is neither kvsplice nor an installed library. A notebook has no file."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package == "kvsplice" or package in sys.stdlib_module_names:
        return False
    file = namespace.get("__file__")
    return not file or not _LIBRARY_FOLDERS & {*Path(file).resolve().parents}
