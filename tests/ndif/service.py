"""One process tree that can be ended as a whole."""

import contextlib
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

# Ray's daemons leave their process group, but not a pid namespace, which ends with its process 1.
UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
INIT = ["bash", "-c", '"$@"; exit $?', "init"]


class Service:
    def __init__(self, command: list[str], env: dict[str, str], log: Path):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                UNSHARE + INIT + command,
                env=env,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until(self, ready: Callable[[], bool], seconds: float = 300) -> None:
        deadline = time.monotonic() + seconds
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Service did not start. End of {self.log}:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.2)

    def runs(self, program: str) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            tree = psutil.Process(self.process.pid).children(recursive=True)
            return any(process.name() == program for process in tree)
        return False

    def kill(self) -> None:
        """Return only when every process has gone, so that the ports are free again."""
        while self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for init in psutil.Process(self.process.pid).children():
                    init.kill()
            time.sleep(0.05)
