"""Where the test server is installed and how it is configured."""

import json
import os
from pathlib import Path

API_URL = "http://127.0.0.1:8001"
REDIS_PORT = 6379
STORE_PORT = 9000

# The controller places models only on GPUs, so Ray advertises one. Each model takes one of the CPUs.
RAY_RESOURCES = {"CPU": 8, "GPU": 1, "cuda_memory_bytes": 16 * 10**9, "object_store_memory": 3 * 10**8}


def install_prefix() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KVSPLICE_NDIF_ENV") or cache / "kvsplice" / "ndif-env").absolute()


def write_config(home: Path) -> None:
    home.mkdir(parents=True, exist_ok=True)
    # Naming a provider keeps Ray from looking for a cloud.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # With nnsight's `.save` mounted on every object, the API fails on uploads over about 1 MB.
    (home / "api.yaml").write_text("APP: {PYMOUNT: false}\n")


def environment(home: Path, ray_dir: Path) -> dict[str, str]:
    """Built from nothing, so that the caller's keys, Python path and Ray settings stay out."""
    return {
        "PATH": f"{install_prefix() / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(home),
        "LANG": "C.UTF-8",
        # Only the actor is copied there: the real service cannot import the project either.
        "PYTHONPATH": str(home / "python"),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_OVERRIDE_RESOURCES": json.dumps(RAY_RESOURCES),
        "RAY_enable_worker_prestart": "0",
        # Ray's workers would give way to any other busy process, and jobs would take minutes.
        "RAY_worker_niceness": "0",
        "NDIF_HOME": str(home / "ndif"),
        "NDIF_RAY_TEMP_DIR": str(ray_dir),
        "NDIF_RAY_ADDRESS": "ray://127.0.0.1:10001",
        "NDIF_REDIS_URL": f"redis://127.0.0.1:{REDIS_PORT}",
        "NDIF_OBJECT_STORE_URL": f"http://127.0.0.1:{STORE_PORT}",
        "NDIF_OBJECT_STORE_ACCESS_KEY": "dummy",
        "NDIF_OBJECT_STORE_SECRET_KEY": "dummy",
        "NDIF_MODEL_IMPORT_PATH": "cpu_actor.CpuActor",
        "NDIF_DEFAULT_DTYPE": "float32",
        "NDIF_DEFAULT_EXECUTION_TIMEOUT_SECONDS": "3600",
        "NDIF_SANDBOX_POOL_SIZE": "1",
        "NDIF_AUTOSCALING_MAX_REPLICAS": "1",
        # By default /status can be a minute behind a deployment.
        "NDIF_STATUS_TTL_S": "1",
    }
