"""NDIF's sandboxing model worker without CUDA. Runs in the server's environment."""

import functools

import ray
import torch
from ndif.services.ray.sandbox import host
from ndif.services.ray.sandbox.model import SandboxModelDeployment
from nnsight.modeling.huggingface import HuggingFaceModel


def adapt_process():
    torch.cuda.synchronize = lambda *args, **kwargs: None
    # Sandbox runners inherit only these names, and would otherwise wait for the Hub.
    host.RUNNER_ENV += ("HF_HUB_OFFLINE",)
    # The stock 30 s is too short when several runners import torch on a busy machine.
    host.spawn = functools.partial(host.spawn, timeout=180)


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
