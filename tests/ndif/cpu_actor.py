"""NDIF's sandboxing model worker without CUDA. Runs in the server's environment."""

from pathlib import Path

import ray
import torch
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel

stock_spawn = host.spawn


def spawn(**kwargs):
    # The stock 30 s leaves little room when several runners import torch on a busy machine.
    sandbox = stock_spawn(timeout=180, **kwargs)
    # A killed runner leaves its socket in /tmp. This link lets Server.stop find it.
    socket = Path(sandbox.path)
    (Path.home() / socket.name).symlink_to(socket)
    return sandbox


def adapt_process():
    torch.cuda.synchronize = lambda *args, **kwargs: None
    # Sandbox runners inherit only these names, and would otherwise wait for the Hub.
    host.RUNNER_ENV += ("HF_HUB_OFFLINE",)
    host.spawn = spawn


@ray.remote(num_cpus=1, max_restarts=-1)
class CpuActor(SandboxModelDeployment):
    CACHEABLE = False  # There is no GPU to move the weights off.

    def load_from_disk(self):
        adapt_process()
        self.gpu_mem_bytes_by_id = {}
        model = HuggingFaceModel.from_model_key(
            self.model_key, dispatch=True, dtype=self.dtype_name, device="cpu", **self.kwargs
        )
        model._module.requires_grad_(False)
        return model
