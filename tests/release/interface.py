"""Describes the public interface of whichever kvsplice is importable.

`python -m tests.release.interface`, with this file put in a release's checkout, records that release's.
"""

import inspect
import json
import pkgutil
import shutil
import tempfile
from pathlib import Path

import click
from click.testing import CliRunner

import kvsplice
from kvsplice.commands import main
from tests.servers.caches import Slot, by_characters
from tests.servers.mock import MockServer, Model, completion

HERE = Path(__file__).parent
MODEL = HERE / "model"
FOLDER = HERE.parent / "formats" / "1"
CASE = {
    "id": "added",
    "cached": [{"role": "user", "content": "Who is A?"}, {"role": "assistant", "content": "The first one."}],
    "visible": [
        {"role": "user", "content": "Who is B?"},
        {"role": "assistant", "content": "The first one."},
        {"role": "user", "content": "Which?"},
    ],
    "expected": "A",
    "choices": ["A", "B"],
}
ON = "--model {model} --dtype float32 --device cpu"
# The changelog's upgrade step for a program that relied on the default policies.
RELEASED_POLICIES = "keep-all,keep-downstream,keep-replies,window:4,window:16,window:64"
DOCUMENTED = ("kvsplice.servers.read_server_check", "kvsplice.audit.live.read_server_audit")
JSON_COMMANDS = [
    *(f"{command} {{run}}" for command in ("verdict", "table", "prereg verify")),
    "show {run} --model {model}",
    "bed list",
    "prereg list",
    "prereg show fit",
    "prereg show checks",
    f"check {ON}",
    f"bed vr --items 1 {ON} --out {{new}}",
    f"bed vr own --items 1 {ON} --out {{new}}",
    f"bed fit --items 1 --dry-run {ON} --out {{new}}",
    f"sweep --over kv --items 1 {ON} --out {{new}}",
    f"audit {{cases}} --probes --max-tokens 2 {ON} --out {{new}}",
    "show {new} --case added",
    "check-server {checked} --dry-run",
    "check-server {checked} --out {new}-check",
    "audit {cases} --server {audited} --dry-run",
    f"audit {{cases}} --server {{audited}} --fail-over 1 {ON} --out {{new}}-live",
]


def options(command=main, path="kvsplice"):
    """By command and flag or argument, what it takes."""
    found = {}
    for parameter in command.params:
        takes = {
            "flag": getattr(parameter, "is_flag", False),
            "required": parameter.required,
            "many": parameter.multiple or parameter.nargs == -1,
            "choices": sorted(getattr(parameter.type, "choices", ())),
        }
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        names = [f"argument {arguments.index(parameter)}"] if parameter in arguments else parameter.opts
        found |= {f"{path} {name}": takes for name in names}
    for name, inner in getattr(command, "commands", {}).items():
        found |= options(inner, f"{path} {name}")
    return found


def signatures():
    """By public function, method and record, each parameter's name, kind and default."""
    callables = {name: getattr(kvsplice, name) for name in kvsplice.__all__ if name != "KvspliceError"}
    callables |= {name: pkgutil.resolve_name(name) for name in DOCUMENTED}
    for name in ("Model", "StaleState"):
        methods = inspect.getmembers(callables.pop(name), inspect.isfunction)
        callables |= {f"{name}.{method}": function for method, function in methods if not method.startswith("_")}
    return {
        name: [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(function).parameters.values()]
        for name, function in callables.items()
    }


def json_keys(folder):
    """By command, the path of every key that `--json` prints."""
    (folder / "cases.jsonl").write_text(json.dumps(CASE))
    paths = {"run": shutil.copytree(FOLDER, folder / "run"), "new": folder / "new", "cases": folder / "cases.jsonl"}
    found, answer = {}, by_characters(lambda *_: completion("A", {"A": -1, "B": -2}))
    with MockServer(Model(shift=0)) as checked, MockServer(Slot(answer)) as audited:
        for command in JSON_COMMANDS:
            words = [
                word.format(model=MODEL, checked=checked.url, audited=audited.url, **paths) for word in command.split()
            ]
            if "--probes" in words:
                words += ["--policy", RELEASED_POLICIES]
            printed = CliRunner().invoke(main, [*words, "--json"], catch_exceptions=False).stdout
            found[command] = _shape(json.loads(printed))
    return found


def _shape(value):
    """Nested keys, with a list's entries merged, and an estimate's many fields as one line."""
    if isinstance(value, list):
        merged = {}
        for entry in value:
            merged |= entry if isinstance(entry, dict) else {}
        return {"[]": _shape(merged)} if merged else None
    if not isinstance(value, dict):
        return None
    inner = {key: _shape(entry) for key, entry in value.items()}
    return inner if any(inner.values()) else " ".join(sorted(key.replace(" ", "_") for key in inner)) or None


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"names": kvsplice.__all__, "options": options(), "signatures": signatures()}
        print(json.dumps({**parts, "json": json_keys(Path(scratch))}, ensure_ascii=False))
