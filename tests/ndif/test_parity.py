"""Each command measures on the server what it measures locally.

If KVSPLICE_TRAFFIC names a file, a JSON line of each remote command's jobs, bytes and seconds is added to it.
"""

import json
import os
import shlex
import shutil
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from transformers.utils import cached_file

from tests.installing import install_wheel
from tests.ndif.commands import CHECKOUT, ROOT, Program, assert_same, rows
from tests.ndif.proxy import Proxy
from tests.tiny import SMOL

TINY = "qwen3_own"
CORE = [
    "bed vr --items {items}",
    "bed fit --items {items} --readout both",
]
OTHERS = [
    "bed own marker edit arith stale-copy explain wording distance operand --items 2",
    "bed think conflict reason binding repair --items 1",
    "sweep --items 2 --over layers --over kv --over dose --over readers --steps 2",
    "audit {cases} --max-tokens 8",
]
HYBRID = ["sweep --items 1 --over memory", "audit {cases} --max-tokens 8"]


def cases_of(name, mode):
    """They share a folder, so its splice checks run once. The wheel adds an item to the checkout's."""
    runs = [("checkout", command.format(items=1)) for command in CORE]
    # How the code is installed does not depend on the model.
    runs += [("wheel", command.format(items=2)) for command in CORE if name == TINY]
    runs += [("wheel", command) for command in OTHERS if (name, mode) == (TINY, "sandboxed")]
    runs += [("checkout", command) for command in HYBRID if name == "qwen3_5"]
    for installation, command in runs:
        label = "-".join([name, mode, installation, command.removeprefix("bed ").split()[0]])
        yield pytest.param(name, mode, installation, command, id=label)


CASES = [
    *(case for name in (TINY, "smol") for mode in ("sandboxed", "trusted") for case in cases_of(name, mode)),
    # Attention sinks, experts, and sliding layers among full ones.
    *cases_of("gpt_oss", "sandboxed"),
    # Hybrids: one inside an image-and-text checkpoint, and one with attention and recurrence in the same layer.
    *cases_of("qwen3_5", "sandboxed"),
    *cases_of("falcon_h1", "sandboxed"),
]


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("parity")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return Program([install_wheel(folder)], folder)


@pytest.fixture(scope="module")
def cases(workdir):
    path = workdir / "cases.jsonl"
    path.write_text("".join((ROOT / "kvsplice/audit/examples.jsonl").read_text().splitlines(keepends=True)[:2]))
    return path


@pytest.fixture(scope="module")
def local_folder(tmp_path_factory):
    """`local_folder(model, commands)` is a run folder in which just those commands have run locally."""

    @cache
    def folder(model, commands):
        out = tmp_path_factory.mktemp("local") / "run"
        if commands[:-1]:
            shutil.copytree(folder(model, commands[:-1]), out)
        CHECKOUT.run(commands[-1], model, out)
        return out

    return folder


@pytest.fixture(scope="module")
def history():
    """The commands that each remote run folder has seen."""
    return defaultdict(tuple)


@pytest.mark.parametrize(("name", "mode", "installation", "command"), CASES)
def test_remote_equals_local(
    request, server, deployed, tiny, workdir, cases, local_folder, history, name, mode, installation, command
):
    # Offline, the server knows models only by their folders.
    model = deployed(Path(cached_file(SMOL, "config.json")).parent if name == "smol" else tiny(name))
    program = request.getfixturevalue("installed") if installation == "wheel" else CHECKOUT
    filled, out = command.format(cases=shlex.quote(str(cases))), workdir / f"{name}-{mode}"

    with Proxy(server.url, mode == "sandboxed") as proxy:
        started = time.monotonic()
        program.run(filled, model, out, proxy.url)
        seconds = time.monotonic() - started
    history[out] += (filled,)
    log_traffic(proxy, seconds, model=name, mode=mode, installation=installation, command=command)

    assert proxy.jobs > 1
    assert_same(rows(out), rows(local_folder(model, history[out])))
    manifest = json.loads((out / "manifest.json").read_text())
    assert (manifest["backend"], manifest["dtype"]) == ("ndif", "float32")


def log_traffic(proxy, seconds, **labels):
    if path := os.environ.get("KVSPLICE_TRAFFIC"):
        figures = {"jobs": proxy.jobs, "bytes_up": proxy.bytes_up, "bytes_down": proxy.bytes_down}
        with open(path, "a") as file:
            print(json.dumps({**labels, **figures, "seconds": round(seconds, 1)}), file=file)
