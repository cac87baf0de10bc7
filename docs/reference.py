"""The reference's three parts, as Markdown: the Python calls, the commands' options and the limits, from the code."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from textwrap import dedent, fill
from typing import Any

import click
from kvsplice.beds import custom
from kvsplice.beds.items import pool_formats, pool_reader
from kvsplice.interventions import effect_maps
from kvsplice.interventions.backends.ndif.limits import RETURNED_BYTES
from kvsplice.prereg.document import MAX_ENTRY_BYTES
from kvsplice.prereg.entry import MAX_ITEMS

import kvsplice
from kvsplice.audit.logs import case_file
from kvsplice.commands import main
from kvsplice.conversation.messages import MAX_MESSAGES, MAX_TOKENS
from kvsplice.policies.names import MAX_POLICIES
from kvsplice.servers.rows import MAX_TRIALS

_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+): ", re.MULTILINE)


def python_calls() -> str:
    public = {name: getattr(kvsplice, name) for name in kvsplice.__all__}
    parts = [_call(f"kvsplice.{name}", own) for name, own in public.items() if inspect.isfunction(own)]
    for owner, variable in ((kvsplice.Model, "model"), (kvsplice.StaleState, "state")):
        parts.append(f"### {owner.__name__}\n\n{_described(owner)}")
        for name, member in vars(owner).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                parts.append(_call(f"{variable}.{name}", member))
    records = (kvsplice.Answer, kvsplice.BedItem, kvsplice.Policy, kvsplice.KvspliceError)
    return "\n".join([*parts, *(f"### {record.__name__}\n\n{_described(record)}" for record in records)])


def commands() -> str:
    return "\n".join(_commands(main, "kvsplice"))


def limits() -> str:
    rows = [
        ("A pool of questions", f"{pool_formats.MAX_BYTES // 10**6} MB, and {pool_reader.MAX_QUESTIONS:,} rows"),
        ("A question, its answer, its topic or its rewording", f"{pool_reader.MAX_CHARACTERS:,} characters"),
        (
            "A pool's reply, system prompt or turn, or a column of your own",
            f"{pool_reader.MAX_PASSAGE_CHARACTERS:,} characters",
        ),
        ("The turns before or after a pool's question", f"{pool_reader.MAX_TURNS}"),
        ("The items of a bed", f"{MAX_ITEMS:,}"),
        (
            "Your own bed",
            f"{MAX_ENTRY_BYTES // 1000} kB, {custom.MAX_CELLS} cells, {custom.MAX_PROBES} probes and "
            f"{custom.MAX_CONTRASTS} contrasts",
        ),
        *((f"The parts of an effect map by `{method}`", f"{most:,}") for method, most in effect_maps.MAX_PARTS.items()),
        ("An audit's file", f"{case_file.MAX_BYTES // 10**6} MB, and {case_file.MAX_CASES:,} cases or requests"),
        ("A conversation", f"{MAX_MESSAGES} messages, and {MAX_TOKENS:,} tokens or the model's context"),
        ("The policies of an audit", f"{MAX_POLICIES}"),
        ("The tensors that one call returns from NDIF", f"{RETURNED_BYTES // 2**20} MiB"),
        ("The trials of each scenario in a server check", f"{MAX_TRIALS:,}"),
    ]
    return _table(("What", "At most"), rows)


def _call(name: str, function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    signature = fill(f"{name}{inspect.Signature(plain)}", 116, subsequent_indent="    ")
    level = "###" if name.startswith("kvsplice") else "####"
    return f"{level} {name}\n\n```python\n{signature}\n```\n\n{_described(function)}"


def _described(documented: object) -> str:
    opening, *sections = _SECTION.split(inspect.getdoc(documented) or "")
    parts = [f"{opening.strip()}\n"]
    for heading, body in zip(sections[0::2], map(dedent, sections[1::2]), strict=True):
        if heading == "Example":
            parts.append(f"```pycon\n{body.strip()}\n```\n")
        elif heading in ("Args", "Attributes"):
            _, *entries = _ENTRY.split(body)
            rows = [(f"`{name}`", _sentence(text)) for name, text in zip(entries[0::2], entries[1::2], strict=True)]
            parts.append(_table(("Argument" if heading == "Args" else "Attribute", "Meaning"), rows))
        else:
            parts.append(fill(f"**{heading}.** {' '.join(body.split())}", 120, break_on_hyphens=False) + "\n")
    return "\n".join(parts)


def _commands(command: click.Command, path: str) -> Iterator[str]:
    context = click.Context(command, info_name=path)
    records = (own.get_help_record(context) for own in command.params if isinstance(own, click.Option))
    options = list(filter(None, records))
    if command is not main:
        usage = " ".join([path, *command.collect_usage_pieces(context)])
        text = inspect.cleandoc(command.help or "").replace("\b\n", "")
        table = _table(("Option", "Meaning"), [(f"`{flags}`", meaning) for flags, meaning in options])
        yield f"### {path}\n\n```text\n{usage}\n```\n\n{text}\n" + (f"\n{table}" if options else "")
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


def _sentence(text: str) -> str:
    line = " ".join(text.split())
    return line[0].upper() + line[1:]


def _table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows))
    first, *others = (f"| {line} |\n" for line in lines)
    return "".join([first, "|---|---|\n", *others])
