"""A real NDIF server on the CPU. Use it under isolated.sh."""

import json
import shutil
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from tests.ndif import settings
from tests.ndif.service import Service

HERE = Path(__file__).parent


def model_key(model_folder, task="text-generation") -> str:
    """The key of TransformersModel(model_folder, task=task). The folder's spelling counts."""
    if not Path(model_folder).is_absolute():
        raise ValueError(f"The server has its own working directory, so {model_folder} must be absolute.")
    fields = {"repo_id": str(model_folder), "revision": None, "task": task}
    return f"nnsight.modeling.transformers.TransformersModel:{json.dumps(fields)}"


class Server:
    url = settings.API_URL

    def __init__(self, workdir):
        self.workdir = Path(workdir).absolute()
        self._home = self.workdir / "home"
        self._services: dict[str, Service] = {}
        self._timeouts: dict[str, float | None] = {}  # Of the deployed models, by key.
        self._ray_dir: Path | None = None

    @property
    def deployed(self) -> list[Path]:
        return [Path(json.loads(key.partition(":")[2])["repo_id"]) for key in self._timeouts]

    def start(self) -> None:
        """Start every service, and deploy again the models that were there at the last stop."""
        if (interfaces := [name for _, name in socket.if_nameindex()]) != ["lo"]:
            raise RuntimeError(f"Found interfaces {interfaces}: run this under tests/ndif/isolated.sh.")
        if not (settings.install_prefix() / "bin" / "ndif").exists():
            raise RuntimeError(f"No server in {settings.install_prefix()}: run tests/ndif/install.sh.")
        if _listening(settings.REDIS_PORT):
            raise RuntimeError("A server is already running in this network namespace.")
        try:
            self._prepare()
            self._start_services()
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        """Kill the services without warning, the API first, as an outage would."""
        while self._services:
            self._services.popitem()[1].kill()
        for link in self._home.glob("sbx-*.sock"):  # See cpu_actor.spawn.
            link.readlink().unlink(missing_ok=True)
            link.unlink()
        if self._ray_dir:
            logs = self._ray_dir / "session_latest" / "logs"
            if logs.exists():
                shutil.copytree(logs, self.workdir / "ray-logs", dirs_exist_ok=True)
            shutil.rmtree(self._ray_dir)
            self._ray_dir = None

    def restart(self) -> None:
        self.stop()
        self.start()

    def deploy(self, model_folder, timeout_seconds: float | None = None) -> None:
        """Deploy and pin a model in place of any earlier deployment, and wait until it has loaded."""
        key = model_key(model_folder)
        self._timeouts.pop(key, None)
        self._admin(evict=[key], deploy={key: timeout_seconds})
        self._timeouts[key] = timeout_seconds

    def evict(self, model_folder, task="text-generation") -> None:
        key = model_key(model_folder, task)
        self._timeouts.pop(key, None)
        self._admin(evict=[key], deploy={})

    def _prepare(self) -> None:
        settings.write_config(self._home)
        (self._home / "python").mkdir(exist_ok=True)
        shutil.copy(HERE / "cpu_actor.py", self._home / "python")
        # Not in workdir: Ray keeps Unix sockets here, whose paths are limited to 107 bytes.
        self._ray_dir = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self._env = settings.environment(self._home, self._ray_dir)
        self._run("ray", "get-auth-token", "--generate")

    def _start_services(self) -> None:
        redis = self._launch("redis", "redis-server", "--port", str(settings.REDIS_PORT), "--save", "")
        store = self._launch("store", "moto_server", "--port", str(settings.STORE_PORT))
        redis.wait_until(lambda: _listening(settings.REDIS_PORT))
        ray = self._launch("ray", "ndif", "start", "ray", "--foreground")
        store.wait_until(lambda: _listening(settings.STORE_PORT))
        # Ray's start script idles in `tail` once it has launched the controller.
        ray.wait_until(lambda: ray.runs("tail"))
        # Models come before the API, or a retrying client would get its own, unpinned deployment.
        if self._timeouts:
            self._admin(evict=[], deploy=self._timeouts)
        config = f"NNSIGHT_CONFIG={self._home / 'api.yaml'}"
        api = self._launch("api", "ndif", "start", "api", "--foreground", "--env", config)
        api.wait_until(lambda: _answers(f"{self.url}/connected") and _answers(f"{self.url}/status"))

    def _launch(self, name: str, *command: str) -> Service:
        self._services[name] = Service(list(command), self._env, self.workdir / f"{name}.log")
        return self._services[name]

    def _admin(self, **order) -> None:
        if not self._services:
            raise RuntimeError("The server is not running.")
        # -P keeps this folder's modules from shadowing the server's.
        self._run("python", "-P", str(HERE / "admin.py"), json.dumps(order))

    def _run(self, *command: str) -> None:
        done = subprocess.run(
            command, env=self._env, cwd=self.workdir, capture_output=True, text=True, timeout=300, check=False
        )
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _answers(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=30):
            return True
    except OSError:
        return False
