"""Choosing a device, its dtype and its memory. The GPUs are simulated, by standing in for torch's queries."""

from types import SimpleNamespace

import pytest
import torch
from kvsplice.interventions.backends import devices
from kvsplice.interventions.backends.local import LocalBackend, full_precision, local_limits
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import GIB
from kvsplice.interventions.models.checkpoint import open_checkpoint

from kvsplice.runner.handle import MIDDLE_MODEL, SMALL_MODEL, STUDY_MODEL, ModelOptions
from tests.loading.models import engine_reading, handle_of

# Name, compute capability and GiB.
T4, V100, L4 = ("Tesla T4", (7, 5), 15), ("Tesla V100", (7, 0), 16), ("NVIDIA L4", (8, 9), 22)


@pytest.fixture
def install(monkeypatch):
    def cards(*gpus, kernels=("sm_70", "sm_80", "sm_90a", "compute_90")):
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: len(gpus),
            "get_arch_list": lambda: list(kernels),
            "get_device_name": lambda gpu: gpus[gpu][0],
            "get_device_capability": lambda gpu: gpus[gpu][1],
            "mem_get_info": lambda gpu: (gpus[gpu][2] * GIB,) * 2,
            "get_per_process_memory_fraction": lambda gpu: 1.0,
            "memory_reserved": lambda gpu: 0,
            "memory_allocated": lambda gpu: 0,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)

    return cards


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    """The driver lists a card, and torch counts it but cannot start CUDA."""
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA L4, 550.54.15'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    devices._warn_once.cache_clear()


def test_balanced_is_sized_over_all_gpus(tiny, install):
    checkpoint = open_checkpoint(str(tiny("plain")))
    install(T4, T4)
    assert ModelOptions(device="cuda").choose_model()[0] == MIDDLE_MODEL
    assert ModelOptions(device="balanced").choose_model()[0] == STUDY_MODEL
    assert local_limits(checkpoint, "float16", "balanced").memory / GIB == pytest.approx(0.75 * 30, abs=0.01)
    assert devices.device_name("balanced") == "Tesla T4, Tesla T4"


def test_a_cap_is_shared_among_gpus(install, monkeypatch):
    install(T4, T4)
    shares = {}
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, gpu: shares.update({gpu: share}))
    devices.enforce_cap("balanced", 15 * GIB)
    assert shares == {0: 0.5, 1: 0.5}


def test_a_run_is_sized_as_it_was_planned(tiny):
    checkpoint, cap = open_checkpoint(str(tiny("plain"))), 2**26
    planned = local_limits(checkpoint, "float32", "cpu", cap)
    assert LocalBackend.load(checkpoint, "float32", "cpu", cap).limits.memory == pytest.approx(planned.memory, rel=1e-4)


@pytest.mark.parametrize(("device", "dtype"), [("cuda", "bfloat16"), ("cuda:1", "float16"), ("balanced", "float16")])
def test_the_dtype_is_one_that_the_cards_have(install, device, dtype):
    install(L4, T4)
    assert devices.default_dtype(devices.resolve_device(device)) == dtype


def test_mps_is_taken_only_where_it_works(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(KvspliceError, match="Apple GPU"):
        devices.resolve_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: False)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 3000)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 1000)
    device = devices.resolve_device("mps")
    assert (device, devices.default_dtype(device), devices.free_bytes(device)) == ("mps", "float16", 2000)


@pytest.mark.parametrize(
    ("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "needs driver 580"), ("12.6", "cannot start CUDA")]
)
def test_an_unusable_gpu_is_explained(unusable_gpu, monkeypatch, caplog, cuda, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert [devices.resolve_device(None), devices.resolve_device(None)] == ["cpu", "cpu"]
    assert caplog.text.count(cause) == 1
    with pytest.raises(KvspliceError, match=cause):
        devices.resolve_device("cuda")


def test_a_gpu_that_is_hidden_on_purpose_is_not_mentioned(unusable_gpu, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (devices.resolve_device(None), caplog.text) == ("cpu", "")


def test_a_card_too_old_for_this_torch_is_explained(install):
    install(V100, kernels=("sm_75", "sm_80"))
    assert devices.resolve_device(None) == "cpu"
    with pytest.raises(KvspliceError, match=r"compute capability 7\.0"):
        devices.resolve_device("cuda")


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:x", "balanced:1", "cuda:2"])
def test_a_device_that_does_not_exist_is_refused(install, device):
    install(L4, L4)
    with pytest.raises(KvspliceError, match=r"Unknown device|sees 2 GPUs"):
        devices.resolve_device(device)


def test_a_failed_cublas_allocation_shrinks_the_job_and_cudnn_attention_is_off(tiny):
    handle, seen = handle_of(tiny("plain")), []
    expected, limits = engine_reading(handle), handle.engine.limits

    def fail_once(*_):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        if len(seen) == 1:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    handle.engine.backend.module.lm_head.register_forward_hook(fail_once)
    assert engine_reading(handle) == expected
    assert handle.engine.limits == limits.halved()
    assert set(seen) == {False}


def test_tf32_is_off_only_during_a_job(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", "none"))
    matmul.fp32_precision = "tf32"
    with full_precision():
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("free_gib", "dtype", "chosen"),
    [
        (64, "bfloat16", MIDDLE_MODEL),
        (8, "bfloat16", MIDDLE_MODEL),
        (13, "float32", MIDDLE_MODEL),
        (8, "float32", SMALL_MODEL),
    ],
)
def test_a_cpu_takes_the_model_that_can_do_the_study_if_it_has_room(monkeypatch, free_gib, dtype, chosen):
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gib * GIB))
    assert ModelOptions(device="cpu", dtype=dtype).choose_model()[0] == chosen
    assert ModelOptions(device="cpu", dtype=dtype, max_memory=6).choose_model()[0] == SMALL_MODEL
