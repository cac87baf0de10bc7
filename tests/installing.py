"""Installs the project where it cannot see the checkout, and without a network."""

import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.cli import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def install_wheel(folder):
    # Built from a copy, since setuptools writes beside the source.
    source = folder / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "runs", "results"))
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", folder, source], check=True)
    shutil.rmtree(source)
    return _install(folder, *folder.glob("*.whl"))


def install_from_git(folder):
    return _install(folder, f"git+{ROOT.as_uri()}")


def _install(folder, requirement):
    """Returns the installed command."""
    environment = folder / "environment"
    venv.create(environment, symlinks=True)
    # Lends the dependencies. A folder added so has its own .pth files ignored, an editable install's too.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([*PIP, "--python", environment / "bin" / "python", "install", *OFFLINE, requirement], check=True)
    return environment / "bin" / "kvsplice"
