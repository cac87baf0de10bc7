"""Starts and stops real inference servers on loopback. `run.sh` installs them."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.tiny import SMOL

# One slot, no stored prompts, and float32 throughout, so that the cache's content is known and nothing is rounded.
EXACT = ("--parallel", 1, "--cache-ram", 0, "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
INSTALLED = Path(os.environ.get("KVSPLICE_SERVERS", ""))
GGUF = INSTALLED / "smollm2-135m-instruct.gguf"
THREADS = os.environ.get("OMP_NUM_THREADS") or str(min(4, len(os.sched_getaffinity(0))))
_START_SECONDS = 180

_CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"


@contextmanager
def llama_server(log, *flags, model=None):
    """Yields the server's URL. The model is SmolLM2-135M-Instruct unless another GGUF file is given."""
    command = [
        INSTALLED / "llama-cpp-env/bin/llama-server",
        "--model",
        model or GGUF,
        "--offline",
        "--threads",
        THREADS,
    ]
    with _running(log, [*command, *flags, *_address(port := _free_port())], port, "health") as url:
        yield url


@contextmanager
def vllm_server(log, adapter=None):
    """SmolLM2-135M-Instruct in bfloat16, on the CPU build that `install_vllm.sh` installs. An `adapter` is `mine`."""
    environment = {
        "VLLM_NO_USAGE_STATS": 1,
        "DO_NOT_TRACK": 1,
        # Without these two it looks for an outside address.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": 1,
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": 1,
    }
    command = [INSTALLED / "vllm-env/bin/python", "-m", "vllm.entrypoints.openai.api_server", "--model", SMOL]
    flags = ["--dtype", "bfloat16", "--enforce-eager", "--enable-prefix-caching", "--enable-prompt-tokens-details"]
    if adapter:
        flags += ["--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "qkv_proj"]
        flags += ["--lora-modules", f"mine={adapter}"]
        # The second gives it a route that empties its cache.
        environment |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": 1, "VLLM_SERVER_DEV_MODE": 1}
    with _running(log, [*command, *flags, *_address(port := _free_port())], port, "health", **environment) as url:
        yield url


@contextmanager
def mlx_server(log, version, model, pid_file=None):
    """Its model is named `default_model`. With a `pid_file`, it is started again whenever it is killed."""
    # MKL stands in for the reference BLAS that mlx ships, which is far slower.
    environment = {"PYTHONPATH": INSTALLED / f"mlx-lm-{version}", "LD_PRELOAD": INSTALLED / "mkl-env/lib/libmkl_rt.so"}
    if version == "0.26.4":
        environment["PYTHONPATH"] = f"{environment['PYTHONPATH']}:{INSTALLED / 'transformers-4.57.6'}"
    command = [sys.executable, "-m", "mlx_lm", "server", "--model", model, *_address(port := _free_port())]
    if pid_file:
        command = ["sh", "-c", 'while :; do "$@" & echo $! >"$0"; wait; done', pid_file, *command]
    with _running(log, command, port, "health", MKL_THREADING_LAYER="sequential", **environment) as url:
        yield url


@contextmanager
def transformers_server(log, version):
    """It loads whichever model a request names. The later version is the one that kvsplice itself uses."""
    module = "transformers.commands.transformers_cli" if version.startswith("4.") else "transformers.cli.transformers"
    command = [sys.executable, "-m", module, "serve", "--device", "cpu", "--dtype", "float32"]
    packages = INSTALLED / f"transformers-{version}"
    with _running(log, [*command, *_address(port := _free_port())], port, "health", PYTHONPATH=packages) as url:
        yield url


@contextmanager
def ollama_server(log, context, model=None):
    """Its model is named `tested`."""
    program, port, folder = INSTALLED / "ollama-env/bin/ollama", _free_port(), log.parent
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
    settings = f"FROM {model or GGUF}\nPARAMETER num_ctx {context}\nPARAMETER num_thread {THREADS}\n"
    (folder / "Modelfile").write_text(f'{settings}PARAMETER stop <|im_end|>\nTEMPLATE """{_CHATML}"""\n')
    with _running(log, [program, "serve"], port, "api/version", **environment) as url:
        create = [program, "create", "tested", "--file", folder / "Modelfile"]
        subprocess.run(create, env=os.environ | environment, check=True, capture_output=True)
        yield url


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _address(port):
    return "--host", "127.0.0.1", "--port", port


@contextmanager
def _running(log, command, port, health, **variables):
    url, environment = f"http://127.0.0.1:{port}", os.environ | {name: str(value) for name, value in variables.items()}
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, env=environment, process_group=0
        )
    try:
        _wait_until_ready(f"{url}/{health}", process, log)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_ready(url, process, log):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(url).is_success:
                return
        time.sleep(0.1)
    raise RuntimeError(f"The server did not start:\n{log.read_text()[-2000:]}")
