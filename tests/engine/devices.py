"""Pretend GPUs. The sums run on the CPU, while each tensor's memory is marked with a device and CUDA's rules apply.

nnsight and accelerate's hooks are the real ones. Kernels, memory and speed are not simulated.
"""

import io
import pickle

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

from tests.engine.sandbox import behind

HOST, FIRST = torch.device("cpu"), torch.device("cuda", 0)


def device_of(tensor):
    # The mark is on the storage, so views and parameters share it.
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "pretend_device", HOST)


def mark(tensor, device):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().pretend_device = device
    return tensor


def tensors_in(*values):
    return [leaf for leaf in tree_flatten(values)[0] if torch.is_tensor(leaf)]


class PretendGpus(TorchFunctionMode):
    """`uploads` lists the shape of each tensor that was moved from the CPU to a GPU."""

    def __init__(self):
        super().__init__()
        self.uploads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == torch.Tensor.device.__get__:
            return device_of(args[0])
        if func in (
            torch._C._nn._parse_to,
            torch.device,
            torch.Tensor.data.__set__,
            torch._has_compatible_shallow_copy_type,
        ):
            return func(*args, **kwargs)
        if func is torch.Tensor.cpu:
            return self._move(args[0], HOST)
        if func is torch.Tensor.to:
            return self._to(*args, **kwargs)
        if kwargs.get("device") is not None:
            device, kwargs = torch.device(kwargs["device"]), {**kwargs, "device": HOST}
        else:
            device = self._common_device(func, args, kwargs)
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            mark(tensor, device)
        return result

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and torch.is_tensor(args[0]):
            device = device_of(args[0])
        converted = mark(tensor.to(dtype or tensor.dtype, copy=copy), device_of(tensor))
        return self._move(converted, device or device_of(tensor))

    def _move(self, tensor, device):
        if device == device_of(tensor):
            return tensor
        if device_of(tensor) == HOST:
            self.uploads.append(tuple(tensor.shape))
        return mark(tensor.clone(), device)

    def _common_device(self, func, args, kwargs):
        operands = tensors_in(args, kwargs)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            # Indices may stay on the CPU.
            operands = [args[0], *(x for x in tensors_in(args[1]) if device_of(x) != HOST), *tensors_in(args[2:])]
        # So may a single number.
        devices = {device_of(x) for x in operands if x.ndim or device_of(x) != HOST}
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device in {func.__name__}, found {devices}")
        return devices.pop() if devices else HOST


def spread(model, gpus):
    """Lays a decoder's layers out over `gpus` devices, with the hooks that `device_map` gives a model."""
    last = torch.device("cuda", gpus - 1)
    layers = model.model.layers
    places = {child: last for child in (*model.model.children(), model.lm_head) if child is not layers}
    places[model.get_input_embeddings()] = FIRST
    places |= {layer: torch.device("cuda", index * gpus // len(layers)) for index, layer in enumerate(layers)}
    for module, device in places.items():
        for tensor in (*module.parameters(), *module.buffers()):
            mark(tensor, device)
    for module, device in {**places, model: FIRST}.items() if gpus > 1 else ():
        hook = AlignDevicesHook(io_same_device=module is model, skip_keys=model._skip_keys_device_placement)
        add_hook_to_module(module, hook)
        # Set only now, or attaching the hook would try to move the weights.
        hook.execution_device = device
    return model


def sandbox(model):
    """Gives `model` its arguments as NDIF's sandbox does: pickled copies, with every tensor on the first GPU."""

    def deliver(args, kwargs):
        copies, wire = {}, io.BytesIO()

        class Sender(pickle.Pickler):
            def persistent_id(self, value):
                if not torch.is_tensor(value):
                    return None
                copy = mark(value.detach().clone(), FIRST)
                is_parameter = isinstance(value, torch.nn.Parameter)
                copies.setdefault(id(value), torch.nn.Parameter(copy, requires_grad=False) if is_parameter else copy)
                return id(value)

        class Receiver(pickle.Unpickler):
            def persistent_load(self, key):
                return copies[key]

        Sender(wire).dump((args, kwargs))
        wire.seek(0)
        return Receiver(wire).load()

    return behind(model, deliver)
