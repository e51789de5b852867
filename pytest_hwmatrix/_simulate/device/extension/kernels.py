"""Registers the device's kernels: one for every operator, and the few that need their own."""

import functools
import math
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import private
from pytest_hwmatrix._simulate.device.aliases import CPU, aten_operator, on_host
from pytest_hwmatrix._simulate.device.extension.autocast import register_autocast
from pytest_hwmatrix._simulate.device.extension.memory import Memory, point_at
from pytest_hwmatrix._simulate.device.extension.operators import OperatorCall
from pytest_hwmatrix._simulate.device.substitutes import KERNELS
from pytest_hwmatrix._simulate.limits import OTHER_LAYOUTS, SimulationLimitError

__tracebackhide__ = True
KEY = "PrivateUse1"


def register_kernels(memory: Memory) -> list[Any]:
    """Returns the libraries, which unregister their kernels if they are collected."""
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")

    def run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return OperatorCall(memory, operator).run(args, kwargs)

    everything.fallback(run, KEY)
    # A generic kernel takes precedence over the fallback. It would be slower, and may need code that we lack.
    generic = private.operators_with_kernels(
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
                grown[: storage.nbytes()].copy_(private.borrow_on_host(storage))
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
