"""Packages beside torch that transformers takes up by itself. Each test has a process, since that happens at import."""

import os
import subprocess
import sys

import pytest

from tests.cli import ROOT

pytestmark = pytest.mark.slow
KERNELS = """
def chunk_gated_delta_rule(*args, **kwargs):
    raise RuntimeError("a kernel was called")
fused_recurrent_gated_delta_rule = chunk_gated_delta_rule
"""
DESCRIBE = """
import sys, kvsplice
from kvsplice.interventions.backends.optional_kernels import describe_kernels, optional_kernels, without_kernels
model = kvsplice.load(sys.argv[1], dtype="float32", device="cpu")
kernels = optional_kernels(module := model._handle.engine.backend.module)
with without_kernels(kernels):
    print(describe_kernels(kernels), optional_kernels(module), "fla" in model._handle.setup["kernels"])
"""


def beside(folder, package, version, files, script, *arguments):
    """What `script` prints, with a package of these `files` installed."""
    about = f"{package}-{version}.dist-info"
    files = files | {f"{about}/METADATA": f"Name: {package}\nVersion: {version}\n", f"{about}/top_level.txt": package}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command, environment = [sys.executable, "-c", script, *arguments], os.environ | {"PYTHONPATH": str(folder)}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    return finished.stdout + finished.stderr


def test_an_optional_kernel_is_known_and_never_given_a_cpus_tensors(tiny, tmp_path):
    files = {"fla/__init__.py": "", "fla/ops/__init__.py": "", "fla/ops/gated_delta_rule.py": KERNELS}
    assert "['fla 9.9'] [] False" in beside(tmp_path, "fla", "9.9", files, DESCRIBE, tiny("qwen3_5_text"))


def test_a_torchvision_that_does_not_match_torch_is_named(tiny, tmp_path):
    files = {"torchvision/__init__.py": 'raise RuntimeError("operator torchvision::nms does not exist")'}
    printed = beside(
        tmp_path, "torchvision", "0.20.0", files, "import sys, kvsplice; kvsplice.load(sys.argv[1])", tiny("plain")
    )
    assert "pip uninstall torchvision" in printed.splitlines()[-1]
