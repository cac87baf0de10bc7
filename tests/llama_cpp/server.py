"""Starts and stops a real llama-server on loopback."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx

# One slot, no stored prompts, and float32 throughout, so that the cache's content is known and nothing is rounded.
EXACT = ("--parallel", 1, "--cache-ram", 0, "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
_START_SECONDS = 120


@contextmanager
def llama_server(log, *flags, model=None, share=1):
    """Yields the server's URL. The model is SmolLM2-135M-Instruct unless another GGUF file is given.

    It takes that `share` of the cores.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    threads = os.environ.get("KVSPLICE_LLAMA_THREADS") or min(4, max(1, int(share * len(os.sched_getaffinity(0)))))
    command = [os.environ["KVSPLICE_LLAMA_SERVER"], "--model", model or os.environ["KVSPLICE_GGUF"], "--offline"]
    command += ["--host", "127.0.0.1", "--port", port, "--threads", threads, *flags]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    with log.open("w") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
        try:
            _wait_until_ready(url, process, log)
            yield url
        finally:
            if process.poll() is None:
                os.kill(process.pid, signal.SIGKILL)
                usage, up = os.wait4(process.pid, 0)[2], time.monotonic() - started
                used = usage.ru_utime + usage.ru_stime
                print(f"\nllama-server {flags} used {used:.0f} CPU seconds in {up:.0f} s, with --threads {threads}")


def _wait_until_ready(url, process, log):
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health").is_success:
                return
        time.sleep(0.1)
    raise RuntimeError(f"llama-server did not start:\n{log.read_text()[-2000:]}")
