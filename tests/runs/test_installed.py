import json
import subprocess

import pytest

from tests.cli import ROOT
from tests.installing import install_from_git, install_wheel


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
        "kvsplice/audit/examples.jsonl",
        "kvsplice/render/report/scripts/router.js",
        "kvsplice/render/report/vendor/plot.min.js",
        "kvsplice/beds/data/starter.toml",
    ):
        assert (packages / data).is_file()
