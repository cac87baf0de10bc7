import json
import subprocess
import sys

import pytest

from tests.cli import ROOT
from tests.installing import install_from_git, install_wheel
from tests.servers.caches import Slot, by_characters
from tests.servers.mock import MockServer, Model


@pytest.mark.slow
@pytest.mark.parametrize("install", [install_wheel, install_from_git])
def test_the_command_runs_outside_the_checkout(tiny, tmp_path, install):
    if install is install_from_git and not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git repository")
    for name in ("stats", "beds", "prereg", "interventions"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the module of a user was imported')")
    program = install(tmp_path)
    subprocess.run([program.with_name("python"), "-c", "import kvsplice; kvsplice.load"], cwd=tmp_path, check=True)
    command = [program, "bed", "vr", "--model", tiny("plain"), "--items", "3", "--json"]
    assert json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)["n"] == 3
    manifest = json.loads((tmp_path / "runs" / "tiny-plain" / "manifest.json").read_text())
    assert bool(manifest["commit"]) == (install is install_from_git)
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    assert [path.name for path in packages.iterdir() if path.is_dir() and not path.suffix] == ["kvsplice"]
    for data in (
        "kvsplice/audit/suite/scenarios.toml",
        "kvsplice/report/scripts/router.js",
        "kvsplice/report/vendor/plot.min.js",
        "kvsplice/beds/data/starter.toml",
    ):
        assert (packages / data).is_file()


@pytest.mark.slow
def test_the_server_commands_run_on_their_own_requirements(tmp_path):
    pinned = (ROOT / "requirements.txt").read_text().splitlines()
    assert set((ROOT / "requirements-servers.txt").read_text().splitlines()[1:]) < set(pinned)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "environment"], check=True)
    python = tmp_path / "environment" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", ROOT / "requirements-servers.txt"], check=True)

    def run(*words):
        return subprocess.run([python, ROOT / "cli.py", *words], cwd=tmp_path, capture_output=True, text=True)

    with MockServer(Model(shift=0)) as checked, MockServer(Slot(by_characters(lambda *_: "6"))) as audited:
        assert "Verdict: " in run("check-server", checked.url).stdout
        assert "differs from its reference in 0 of" in run("audit", "examples", "--server", audited.url).stdout
    assert "is not installed. Run: pip install -r requirements.txt" in run("bed", "vr").stderr
