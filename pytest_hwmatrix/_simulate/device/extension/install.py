"""Puts a device written in Python into torch's one slot for an extension, with its kernels and autocast."""

import functools
import math
import re
from typing import Any

import torch

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.children import in_child
from pytest_hwmatrix._simulate.device import collectives, torch_internals
from pytest_hwmatrix._simulate.device.extension.module import DeviceModule, patch_torch
from pytest_hwmatrix._simulate.device.extension.operators import Memory, OperatorCall, point_at
from pytest_hwmatrix._simulate.device.seeds import seed_at_random
from pytest_hwmatrix._simulate.device.substitutes import KERNELS
from pytest_hwmatrix._simulate.device.torch_internals import CPU, aten_operator, on_host
from pytest_hwmatrix._simulate.installed_torch import torch_headers
from pytest_hwmatrix._simulate.limits import OTHER_LAYOUTS, SimulationLimitError
from pytest_hwmatrix._torch.private import extension_slot_owner

__tracebackhide__ = True
KEY = "PrivateUse1"
_KEY = "AutocastPrivateUse1"


def register(simulation: Simulation) -> tuple[str, list[Any]]:
    """Returns the dispatch key, and what has to stay alive."""
    if owner := extension_slot_owner():
        raise RuntimeError(f"torch has room for one such backend, and this process already has {owner}.")
    memory = Memory(simulation.device_type, [device.memory_bytes for device in simulation.devices])
    seed_at_random(memory.generators, lambda: memory.is_in_bad_fork)
    module = DeviceModule(memory, simulation.machine.backend(simulation.backend))
    torch_internals.register_python_backend(memory.name, module)
    kept = register_kernels(memory)
    torch_internals.override_accelerator_hooks(module.accelerator_hooks())
    patch_torch(memory)
    in_child.with_device(memory.report_use)
    if torch.distributed.is_available():
        torch.distributed.Backend.backend_capability["gloo"].append(memory.name)
        torch.distributed.Backend.default_device_backend_map[memory.name] = "gloo"
    return KEY, [*kept, *collectives.register(KEY)]


def register_kernels(memory: Memory) -> list[Any]:
    """Returns the libraries, which unregister their kernels if they are collected."""
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")

    def run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return OperatorCall(memory, operator).run(args, kwargs)

    everything.fallback(run, KEY)
    # A generic kernel takes precedence over the fallback. It would be slower, and may need code that we lack.
    generic = torch_internals.operators_with_kernels(
        "aten", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    )
    convolutions = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
    kernels = {operator: functools.partial(run, operator) for operator in (*generic, *convolutions)}
    kernels |= {aten_operator(name): kernel for name, kernel in _Special(memory).by_name().items()}
    for operator in kernels.keys() - set(map(aten_operator, KERNELS)):
        aten.impl(operator, kernels[operator], KEY)
    register_autocast(memory.name, everything, aten)
    return [everything, aten]


class _Special:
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
            "_has_compatible_shallow_copy_type": lambda *pair: all(map(_is_dense, pair)),
        }

    def copy(self, target: Any, source: Any, non_blocking: bool = False) -> Any:
        _anywhere_on_host(target).copy_(_anywhere_on_host(source))
        return target

    def to_copy(self, tensor: Any, *, device: Any = None, **options: Any) -> Any:
        device = tensor.device if device is None else device
        options |= {"non_blocking": False, "pin_memory": None}
        if device.type != self._memory.name:
            return torch.ops.aten._to_copy.default(_anywhere_on_host(tensor), device=device, **options)
        index = self._memory.index_of(device)
        return self._memory.adopt(
            torch.ops.aten._to_copy.default(_anywhere_on_host(tensor), device=CPU, **options), index
        )

    def resize(self, tensor: Any, size: list[int], *, memory_format: Any = None) -> Any:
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


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized))


def _anywhere_on_host(tensor: Any) -> Any:
    if tensor.layout != torch.strided:
        raise SimulationLimitError(OTHER_LAYOUTS)
    return tensor if tensor.is_cpu or tensor.is_meta else on_host(tensor)


def register_autocast(device_type: str, everything: Any, aten: Any) -> None:
    everything.fallback(torch.library.fallthrough_kernel, _KEY)
    header = (torch_headers() / "ATen/autocast_mode.h").read_text(encoding="utf-8")
    for policy, body in re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)", header):
        for parts in re.findall(r'_\((\w+)(?:, (\w+))?\)|"([\w.]+)"', body):
            name = ".".join(filter(None, parts))
            aten.impl(name, functools.partial(_run, device_type, policy, name), _KEY)
    aten.impl("binary_cross_entropy", _refuse_binary_cross_entropy, _KEY)


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, on the values before the sigmoid."
    )


def _run(device_type: str, policy: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    def is_eligible(value: Any) -> bool:
        ours = isinstance(value, torch.Tensor) and value.device.type == device_type
        return bool(ours and value.is_floating_point() and value.dtype != torch.float64)

    def cast(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cast(item) for item in value]
        return value.to(dtype) if is_eligible(value) else value

    all_narrow = all(value.dtype != torch.float32 for value in filter(is_eligible, args))
    lower = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and all_narrow)
    dtype = torch.get_autocast_dtype(device_type) if lower else torch.float32
    with torch_internals.without_autocast():
        return aten_operator(name)(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})
