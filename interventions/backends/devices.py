"""The devices that a local model can run on: which are usable, their dtype, and their memory."""

from __future__ import annotations

import logging
import os
import platform
import subprocess
from functools import cache

import psutil
import torch
from kvsplice.interventions.backends.cpu_kernels import has_native, processor_name
from kvsplice.interventions.errors import KvspliceError
from kvsplice.interventions.limits import GIB

SHARDED = "balanced"
# Past this, a CPU gains nothing from larger batches, and other programs need the memory.
CPU_WORKING_MEMORY = 10 * GIB
_OLDEST_DRIVER_BY_CUDA = {11: 450, 12: 525, 13: 580}
_FIRST_CAPABILITY_WITH_BF16 = 8
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


def resolve_device(device: str | None) -> str:
    """A device that works. By default it is a GPU, or else the CPU, with a warning if a GPU had to be passed over."""
    if device in (None, "auto"):
        obstacle = _cuda_obstacle("cuda")
        if torch.cuda.is_available() and not obstacle:
            return "cuda"
        if obstacle:
            _warn_once(f"Running on the CPU. {obstacle}")
        return "cpu"
    device = str(device)
    kind, colon, index = device.partition(":")
    if device not in ("cpu", "mps", SHARDED) and not (kind == "cuda" and (index.isdecimal() or not colon)):
        raise KvspliceError(f"Unknown device {device!r}: use cpu, cuda, cuda:N, mps or {SHARDED}.")
    if device == "mps" and not torch.backends.mps.is_available():
        raise KvspliceError("Device mps is not available: it needs an Apple GPU, and a torch built for it.")
    if kind in ("cuda", SHARDED):
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if count and int(index or 0) >= count:
            raise KvspliceError(f"Device {device} is not available: torch sees {count} GPUs.")
        if obstacle := _cuda_obstacle(device):
            raise KvspliceError(f"Device {device} is not available. {obstacle}")
        if not count:
            raise KvspliceError(f"Device {device} is not available: torch sees 0 GPUs.")
    return device


def default_dtype(device: str) -> str:
    """bf16 wherever the hardware computes in it. Emulated, it is slower than what the hardware does have."""
    if device == "cpu":
        return "bfloat16" if has_native("bfloat16") else "float32"
    if device == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = all(torch.cuda.get_device_capability(gpu)[0] >= _FIRST_CAPABILITY_WITH_BF16 for gpu in _gpus(device))
    return "bfloat16" if native else "float16"


def device_name(device: str) -> str:
    return ", ".join(torch.cuda.get_device_name(gpu) for gpu in _gpus(device)) or device


def hardware(device: str) -> list[str]:
    """What decides the kernels that torch picks. Machines that share a home folder may differ in it."""
    processor = [platform.machine(), processor_name(), torch.backends.cpu.get_cpu_capability()]
    return [*processor, *(f"{gpu}: {torch.cuda.get_device_name(gpu)}" for gpu in _gpus(device))]


def free_bytes(device: str) -> int:
    if gpus := _gpus(device):
        return sum(map(_free_on_gpu, gpus))
    available = int(psutil.virtual_memory().available)
    if device == "mps":
        return min(available, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return available


def spare_bytes(device: str, budget: int, weights: int) -> int:
    """What jobs may use of a `budget` of bytes that also holds the weights."""
    return min(budget - weights, CPU_WORKING_MEMORY) if device == "cpu" else budget - weights


def enforce_cap(device: str, cap: int) -> None:
    """Have torch refuse to take more than `cap` bytes, shared among the device's GPUs by their size."""
    total = sum(torch.cuda.mem_get_info(gpu)[1] for gpu in _gpus(device))
    for gpu in _gpus(device):
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap / total), gpu)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only torch's own GPU allocator has an error class for it."""
    return isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY)


def _gpus(device: str) -> list[int]:
    if device == SHARDED:
        return list(range(torch.cuda.device_count()))
    return [int(device.partition(":")[2] or 0)] if device.startswith("cuda") else []


def _free_on_gpu(gpu: int) -> int:
    free, total = torch.cuda.mem_get_info(gpu)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(gpu))
    reserved = torch.cuda.memory_reserved(gpu)
    # What torch has reserved and does not use is free to it, though not to the driver.
    return min(free, allowed - reserved) + reserved - torch.cuda.memory_allocated(gpu)


def _cuda_obstacle(device: str) -> str | None:
    """Why torch cannot use a GPU that is present, and how to mend it."""
    if torch.cuda.is_available():
        return next(filter(None, map(_missing_kernels, _gpus(device))), None)
    hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden_on_purpose or not (installed := _installed_gpu()):
        return None
    card, driver = installed
    found = f"This machine has a GPU ({card}), but torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{found} is built without CUDA. Install a CUDA build of torch."
    needed = _OLDEST_DRIVER_BY_CUDA.get(int(torch.version.cuda.partition(".")[0]), 0)
    if driver < needed:
        return (
            f"{found} is built for CUDA {torch.version.cuda}, which needs driver {needed}, and the driver is {driver}. "
            "Update the driver, or install a torch built for the CUDA version that nvidia-smi shows."
        )
    return f"{found} cannot start CUDA. Check CUDA_VISIBLE_DEVICES, and that this user or container may use the GPU."


def _missing_kernels(gpu: int) -> str | None:
    built_for = [int(digits) for name in torch.cuda.get_arch_list() if (digits := name.removeprefix("sm_")).isdecimal()]
    major, minor = torch.cuda.get_device_capability(gpu)
    if not built_for or 10 * major + minor >= min(built_for):
        return None
    return (
        f"The {torch.cuda.get_device_name(gpu)} has compute capability {major}.{minor}, for which torch "
        f"{torch.__version__} has no kernels. Install a torch built for an older CUDA version."
    )


def _installed_gpu() -> tuple[str, int] | None:
    """The first NVIDIA card's name and its driver's major version, as the driver's own tool gives them."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
        card, _, driver = listing.partition("\n")[0].rpartition(", ")
        return card, int(driver.partition(".")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("kvsplice").warning(message)
