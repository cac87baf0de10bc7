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
    command = [install(tmp_path), "bed", "vr", "--model", tiny("plain"), "--items", "3", "--json"]
    assert json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)["n"] == 3
    manifest = json.loads((tmp_path / "runs" / "tiny-plain" / "manifest.json").read_text())
    assert bool(manifest["commit"]) == (install is install_from_git)
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    for data in (
        "kvsplice/audit/examples.jsonl",
        "kvsplice/render/report/templates/browser.js",
        "kvsplice/beds/data/starter.toml",
    ):
        assert (packages / data).is_file()
