"""Runs kvsplice's commands in this process, and reads what they store."""

import json
from pathlib import Path

from click.testing import CliRunner

from kvsplice.commands import main
from tests.tiny import DEVICE

ROOT = Path(__file__).parents[1]


def invoke(*words, code=0):
    result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def as_json(*words, code=0):
    return json.loads(invoke(*words, "--json", code=code).stdout)


def refusal(*words):
    """The one line with which a command is refused."""
    error = invoke(*words, code=2 if words[0] == "audit" else 1).stderr.partition("Error: ")[2]
    assert error.count("\n") == 1
    return error


def on(model, out):
    return ["--model", model, "--out", out, "--dtype", "float32", "--device", DEVICE]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def measurements(folder):
    rows = lines(folder / "measurements.jsonl")
    keyed = {(row["item"], row["cell"], row["probe"], row.get("order")): row for row in rows}
    assert len(keyed) == len(rows), "a measurement was made twice"
    return keyed


def items(folder):
    return {row["item"]: row for path in folder.glob("items*.jsonl") for row in lines(path)}


def in_export_order(folder):
    return [row for _, row in sorted(measurements(folder).items(), key=lambda pair: (*pair[0][:3], pair[0][3] or 0))]
