"""Puts a device written in Python into torch's one slot for an extension, with its kernels and autocast."""

import functools
import math
from typing import Any

import torch

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.children import in_child
from pytest_hwmatrix._simulate.device import collectives, torch_internals
from pytest_hwmatrix._simulate.device.extension.autocast import register_autocast
from pytest_hwmatrix._simulate.device.extension.memory import Memory, point_at
from pytest_hwmatrix._simulate.device.extension.module import DeviceModule
from pytest_hwmatrix._simulate.device.extension.operators import OperatorCall
from pytest_hwmatrix._simulate.device.extension.patches import patch_torch
from pytest_hwmatrix._simulate.device.seeds import seed_at_random
from pytest_hwmatrix._simulate.device.substitutes import KERNELS
from pytest_hwmatrix._simulate.device.torch_internals import CPU, aten_operator, on_host
from pytest_hwmatrix._simulate.limits import OTHER_LAYOUTS, SimulationLimitError
from pytest_hwmatrix._torch.private import extension_slot_owner

__tracebackhide__ = True
KEY = "PrivateUse1"


def register(simulation: Simulation) -> tuple[str, list[Any]]:
    """Register the device with torch. Return its dispatch key, and the libraries to keep alive."""
    owner = extension_slot_owner()
    if owner:
        raise RuntimeError(f"torch has room for one such backend, and this process already has {owner}.")
    memory = Memory(simulation.device_type, [device.memory_bytes for device in simulation.devices])
    seed_at_random(memory.generators, lambda: memory.is_in_bad_fork)
    module = DeviceModule(memory, simulation.machine.backend(simulation.backend))
    torch_internals.register_python_backend(memory.name, module)
    kept = register_kernels(memory)
    torch_internals.override_accelerator_hooks(module.accelerator_hooks())
    patch_torch(memory)
    in_child.follow_torch(memory.report_use)
    if torch.distributed.is_available():
        torch.distributed.Backend.backend_capability["gloo"].append(memory.name)
        torch.distributed.Backend.default_device_backend_map[memory.name] = "gloo"
    return KEY, [*kept, *collectives.register(KEY)]


def register_kernels(memory: Memory) -> list[Any]:
    """Register a kernel for every operator. Return the libraries, which unregister them if they are collected."""
    everything = torch.library.Library("_", "IMPL")
    aten = torch.library.Library("aten", "IMPL")

    def run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return OperatorCall(memory, operator).run(args, kwargs)

    everything.fallback(run, KEY)
    # A generic kernel takes precedence over the fallback. It would be slower, and may need code that we lack.
    generic = torch_internals.operators_with_kernels(
        "aten", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    )
    convolutions = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
    kernels = {operator: functools.partial(run, operator) for operator in (*generic, *convolutions)}
    kernels |= {aten_operator(name): kernel for name, kernel in _SpecialKernels(memory).by_name().items()}
    substituted = {aten_operator(name) for name in KERNELS}
    for operator in kernels.keys() - substituted:
        aten.impl(operator, kernels[operator], KEY)
    register_autocast(memory.name, everything, aten)
    return [everything, aten]


class _SpecialKernels:
    """The kernels that cross devices or change a tensor's storage, and so can't just run on CPU aliases."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def by_name(self) -> dict[str, Any]:
        return {
            # Not `_copy_from`, where resolving a conjugate would copy again, without end.
            "copy_": self.copy,
            "_to_copy": self.to_copy,
            "resize_": self.resize,
            "set_": self.clear,
            # As on hardware, `Module.to` then keeps its parameters, which optimisers and tied weights refer to.
            "_has_compatible_shallow_copy_type": lambda *pair: all(map(_is_plain, pair)),
        }

    def copy(self, target: Any, source: Any, non_blocking: bool = False) -> Any:
        _host_view(target).copy_(_host_view(source))
        return target

    def to_copy(self, tensor: Any, *, device: Any = None, **options: Any) -> Any:
        device = tensor.device if device is None else device
        options |= {"non_blocking": False, "pin_memory": None}
        if device.type != self._memory.name:
            return torch.ops.aten._to_copy.default(_host_view(tensor), device=device, **options)
        index = self._memory.index_of(device)
        copied = torch.ops.aten._to_copy.default(_host_view(tensor), device=CPU, **options)
        return self._memory.adopt(copied, index)

    def resize(self, tensor: Any, size: list[int], *, memory_format: Any = None) -> Any:
        """Give a tensor a new size, and a larger storage with the same first bytes if it needs one."""
        if tuple(size) == tensor.shape and memory_format is None:
            return tensor
        strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
        needed = (tensor.storage_offset() + math.prod(size)) * tensor.element_size()
        storage = tensor.untyped_storage()
        if needed > storage.nbytes():
            grown = torch.UntypedStorage(needed, device=CPU)
            if storage.nbytes():
                grown[: storage.nbytes()].copy_(torch_internals.borrow_on_host(storage))
            storage = self._memory.adopt_storage(grown, tensor.get_device())
        layout = torch.empty(0, device="meta").as_strided(size, strides, tensor.storage_offset())
        return point_at(tensor, storage, layout)

    def clear(self, tensor: Any) -> Any:
        empty = tensor.new_empty(0)
        return point_at(tensor, empty.untyped_storage(), empty)


def _is_plain(tensor: Any) -> bool:
    """Say whether a tensor is an ordinary one: strided, with data, and neither nested nor quantized."""
    return bool(tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized))


def _host_view(tensor: Any) -> Any:
    """Return a device tensor's CPU alias, and any other tensor as it is."""
    if tensor.layout != torch.strided:
        raise SimulationLimitError(OTHER_LAYOUTS)
    return tensor if tensor.is_cpu or tensor.is_meta else on_host(tensor)
