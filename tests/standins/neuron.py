"""The habits of torch-neuronx at its Python process group (distributed/backend.py, csrc/core/NeuronDevice.cpp).

A rank has one core, whose device index is its local rank. The group has no send and no recv.
"""

import os
import types

import torch
import torch.distributed as dist

from standins.vendors import on_transfer


def install(device, folder):
    all_cores, set_device = range(device.device_count()), device.set_device
    device.cores, device.first_index = None, 0

    def visible():
        first, _, last = os.environ.get("NEURON_RT_VISIBLE_CORES", "").partition("-")
        return list(range(int(first), int(last or first) + 1) if first else all_cores)

    def start(index):
        device.cores = device.cores or visible()
        if not device.first_index <= index < device.first_index + len(device.cores):
            raise ValueError(f"Device index {index} is out of range for this process")

    def create(store, rank, size, timeout):
        assert device.cores is None, "Neuron runtime should not be initialized before the init_process_group."
        os.environ.setdefault("NEURON_RT_VISIBLE_CORES", os.environ["LOCAL_RANK"])
        assert len(visible()) == 1, "Attempted to have more than one device per process in distributed setup"
        device.first_index = int(os.environ["LOCAL_RANK"])
        device.set_device(device.first_index)
        return Group(store, rank, size, timeout)

    device.device_count, device.is_initialized = lambda: len(visible()), lambda: device.cores is not None
    device.set_device = lambda index: start(index) or set_device(index)
    device.number_of = lambda index: device.cores[index - device.first_index]
    device.get_device_name = lambda index: f"neuron:{index}"
    device.get_device_properties = lambda index: types.SimpleNamespace(name="Trainium2", total_memory=24 << 30)
    on_transfer("neuron", lambda tensor, target: start(target.index) or tensor)
    dist.Backend.register_backend("neuron", create, devices=["neuron"])


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "neuron"

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name

    def _get_backend(self, device):
        return self

    def allreduce(self, tensors, options):
        return _on_host(tensors, lambda copies: self._gloo.allreduce(copies, options))

    def broadcast(self, tensors, options):
        return _on_host(tensors, lambda copies: self._gloo.broadcast(copies, options))

    def allgather(self, outputs, inputs, options=None):
        return _on_host(outputs[0], lambda copies: self._gloo.allgather([copies], [inputs[0].cpu()]))


def _on_host(tensors, run):
    copies = [tensor.cpu() for tensor in tensors]
    run(copies).wait()
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor.copy_(copy)
    done = torch.futures.Future()
    done.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(done)
