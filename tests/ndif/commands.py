"""Runs kvsplice's commands as a user would, and compares what they wrote."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.cli import ROOT

NATS = 1e-3
# Per file, the fields that name a row.
KEYS = {
    "items.jsonl": ("item",),
    "measurements.jsonl": ("item", "cell", "probe", "order"),
    "audit.jsonl": ("case", "policy"),
}
NUMBERS = ("log_odds", "mass", "kl")
EXACT = ("text", "token_ids", "reply", "reply_ids")


class Program:
    def __init__(self, argv, cwd):
        self.argv, self.cwd = argv, cwd

    def run(self, command, model, out, host=None):
        """The command's JSON output. Without a `host` it runs locally, in the server's dtype."""
        where = ["--remote", "--host", host] if host else ["--dtype", "float32"]
        argv = [*self.argv, *shlex.split(command), "--model", model, *where, "--json", *(["--out", out] if out else [])]
        done = subprocess.run(argv, cwd=self.cwd, capture_output=True, text=True, timeout=1800, check=False)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)


CHECKOUT = Program([sys.executable, "cli.py"], ROOT)


def rows(folder):
    found = {}
    for path in folder.glob("*.jsonl"):
        fields = KEYS.get(path.name) or (KEYS["items.jsonl"] if "items" in path.name else None)
        for row in map(json.loads, path.read_text().splitlines() if fields else ()):
            key = (path.name, *(str(row.get(field)) for field in fields))
            assert key not in found, f"{key} was stored twice"
            found[key] = row
    return found


def assert_same(remote, local):
    assert remote.keys() == local.keys()
    assert any(field in row for row in local.values() for field in ("log_odds", "text"))
    for key, row in local.items():
        for field in NUMBERS:
            assert remote[key].get(field) == pytest.approx(row.get(field), abs=NATS), (key, field)
        for field in EXACT:
            assert remote[key].get(field) == row.get(field), (key, field)
