"""What each vendor's package does on import, with the quirks of its API. The tensors are the simulated device's."""

import os
import sys
import types

import torch

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._select.machines import build_machine
from pytest_hwmatrix._simulate.device.install import install
from pytest_hwmatrix._vendors.base import Machine

_COLLECTIVES = {"npu": "hccl", "hpu": "hccl", "mlu": "cncl", "musa": "mccl", "neuron": "neuron", "tpu": "tpu_dist"}
_NARROWING = {torch.float64: torch.float32, torch.int64: torch.int32}


def register(name, count=2, mask=None, faults=None):
    """`faults` maps a device's index to "refuse", "wrong" or "abort"."""
    if hasattr(torch, name):
        return
    visible = os.environ[mask].split(",") if mask and mask in os.environ else list(map(str, range(count)))
    install(Simulation(name, build_machine(name, Machine("", len(visible)))))
    del torch.distributed.Backend.default_device_backend_map[name]  # that gloo serves it is the simulation's own
    device = getattr(torch, name)
    device.physical = visible
    device.get_device_properties = lambda index=0: types.SimpleNamespace(
        name=f"{name} card", total_memory=64 << 30, major=5, minor=0
    )
    globals().get(f"_{name}", lambda device: None)(device)
    _wrap_transfers(name, {int(index): fault for index, fault in (faults or {}).items()})
    _play_collective(_COLLECTIVES.get(name))


def _npu(device):
    device.get_device_properties = lambda index: types.SimpleNamespace(
        name="Ascend910B2", total_memory=64 << 30, major=None, minor=None, uuid="00000000-0000-0000-0000-000000000000"
    )
    # As with TORCH_TRANSFER_TO_NPU=1.
    torch.cuda.is_available, torch.cuda.device_count = device.is_available, device.device_count


def _hpu(device):
    device.get_device_properties = lambda index: "(sramSize=50331648, dramSize=102106132480, device_type=GAUDI2)"
    device.get_device_name = lambda index: "GAUDI2"
    device.synchronize = lambda: None


def _neuron(device):
    device.get_device_name = lambda index: f"neuron:{index}"
    device.get_device_properties = lambda index: types.SimpleNamespace(name="Trainium2", total_memory=24 << 30)


def _tpu(device):
    def only_for_torch(function):
        def guarded(*args):
            if not sys._getframe(1).f_globals["__name__"].startswith("torch."):
                raise RuntimeError("use torch.accelerator")
            return function(*args)

        return guarded

    def set_tpu_launch_env(*, nproc_per_node):
        os.environ["TORCH_TPU_TOPOLOGY"] = f"{nproc_per_node},1,1"

    for name in ("is_available", "device_count", "set_device", "synchronize", "current_device"):
        setattr(device, name, only_for_torch(getattr(device, name)))
    device.get_device_properties = lambda index: types.SimpleNamespace(name="TPU v6e", total_memory=32 << 30)
    device.distributed = types.SimpleNamespace(set_tpu_launch_env=set_tpu_launch_env)
    print("libtpu says hello")


def _wrap_transfers(name, faults):
    real_to = torch.Tensor.to

    def to(tensor, *args, **kwargs):
        if not (args and str(args[0]).startswith(name)):
            return real_to(tensor, *args, **kwargs)
        fault = faults.get(torch.device(args[0]).index)
        if fault == "refuse":
            raise RuntimeError("failed to allocate 256 bytes")
        if fault == "abort":
            os.abort()
        if name in ("npu", "hpu", "mlu", "neuron") and tensor.dtype in _NARROWING:
            tensor = real_to(real_to(tensor, _NARROWING[tensor.dtype]), tensor.dtype)
        return real_to(tensor * 0 if fault == "wrong" else tensor, *args, **kwargs)

    torch.Tensor.to = to


def _play_collective(collective):
    dist, real_init = torch.distributed, torch.distributed.init_process_group

    def init_process_group(backend, **kwargs):
        assert backend != "tpu_dist" or os.environ["TORCH_TPU_TOPOLOGY"] == f"{kwargs['world_size']},1,1"
        real_init("gloo", **kwargs)

    dist.init_process_group = init_process_group
    dist.is_backend_available = lambda name: name in ("gloo", collective)
