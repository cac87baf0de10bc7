"""Installs the project's wheel where it cannot see the checkout, and without a network."""

import shutil
import subprocess
import sys
import sysconfig
import venv

from tests.ndif.commands import ROOT, Program


def install(folder):
    # Built from a copy, since setuptools writes beside the source.
    source, environment = folder / "source", folder / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "runs", "results"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", folder, source], check=True)
    shutil.rmtree(source)

    venv.create(environment, symlinks=True)
    (wheel,) = folder.glob("*.whl")
    python = environment / "bin" / "python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", "--no-index", wheel], check=True)
    # Lends the dependencies. A folder added so has its own .pth files ignored, an editable install's too.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return Program([environment / "bin" / "kvsplice"], folder)
