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

from tests.ndif import wheel
from tests.ndif.commands import CHECKOUT, ROOT, assert_same, rows
from tests.ndif.proxy import Proxy
from tests.tiny import SMOL

CORE = [
    "bed vr --items 3 --readout both",
    "bed fit --items 3 --readout both",
]
OTHERS = [
    "bed own --items 3",
    "bed marker --items 3",
    "bed edit --items 3",
    "bed think --items 3",
    "bed arith --items 3",
    "bed mechanism --items 3",
    "bed stale-copy --items 3",
    "bed conflict --items 3",
    "bed explain --items 3",
    "sweep --items 3 --over layers --over kv",
    "audit {cases}",
]
# Model, mode, installation and commands. A row's commands share a folder, so its splice checks run once.
RUNS = [
    (name, mode, installation, CORE + (OTHERS if (name, mode, installation) == ("qwen3", "sandboxed", "wheel") else []))
    for name in ("qwen3", "smol")
    for mode in ("trusted", "sandboxed")
    for installation in ("checkout", "wheel")
]
CASES = [
    pytest.param(*run, command, id="-".join([*run, command.removeprefix("bed ").split()[0]]))
    for *run, commands in RUNS
    for command in commands
]


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    return tmp_path_factory.mktemp("parity")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return wheel.install(tmp_path_factory.mktemp("wheel"))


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
    filled, out = command.format(cases=shlex.quote(str(cases))), workdir / f"{name}-{mode}-{installation}"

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
