"""Device tensors as relabelled host tensors, and the count of their bytes."""

import weakref
from typing import Any

import torch

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.device.limits import SimulationLimitError
from pytest_hwmatrix._torch import private

CPU = torch.device("cpu")


class Memory:
    def __init__(self, simulation: Simulation) -> None:
        self.name, self.count = simulation
        self.current = 0
        self.allocated = [0] * self.count
        self.peak = [0] * self.count
        self._live: dict[int, Any] = {}

    def index_of(self, device: Any) -> int:
        """`device` is whatever `torch.cuda`'s functions take: None, an index, a string or a device."""
        if isinstance(device, str | torch.device):
            if torch.device(device).type != self.name:
                raise ValueError(f"Expected a {self.name} device, but got: {device}")
            device = torch.device(device).index
        index: int = self.current if device is None else device
        if not 0 <= index < self.count:
            raise RuntimeError(f"invalid device ordinal: {self.name}:{index}, of {self.count} simulated devices")
        return index

    def adopt(self, host: Any, index: int) -> Any:
        """Turn a CPU tensor that nobody else holds into a device tensor."""
        if host.layout != torch.strided or host.is_nested or host.is_quantized:
            raise SimulationLimitError("sparse, nested and quantized tensors are not simulated")
        if private.is_virtual_zero(host):
            host = torch.zeros(host.shape, dtype=host.dtype, device=CPU)
        elif host.is_conj() or host.is_neg():
            host = host.resolve_conj().resolve_neg()
        storage = host.untyped_storage()
        self._count(storage, index)
        # The whole storage crosses, so that offsets and strides mean the same on both sides.
        whole = private.relabel(torch.empty(0, dtype=host.dtype, device=CPU).set_(storage), index)
        return point_at(whole, whole.untyped_storage(), host)

    def adopt_storage(self, host: Any, index: int) -> Any:
        return self.adopt(torch.empty(0, dtype=torch.uint8, device=CPU).set_(host), index).untyped_storage()

    def _count(self, storage: Any, index: int) -> None:
        key, size = id(storage), storage.nbytes()
        if key in self._live:
            return

        def freed(_: object) -> None:
            del self._live[key]
            self.allocated[index] -= size

        self._live[key] = weakref.ref(storage, freed)
        self.allocated[index] += size
        self.peak[index] = max(self.peak[index], self.allocated[index])


def on_host(tensor: Any) -> Any:
    """A CPU tensor over the same bytes. It is valid only while `tensor` lives."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    host = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(
        private.borrow_on_host(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    if tensor.is_conj() or tensor.is_neg():
        private.copy_lazy_flags(tensor, host)
    return host


def point_at(tensor: Any, storage: Any, layout: Any) -> Any:
    """Give `tensor` that storage, with the offset, sizes and strides of the tensor `layout`."""
    return private.run_cpu_kernel(
        torch.ops.aten.set_.source_Storage_storage_offset,
        tensor,
        storage,
        layout.storage_offset(),
        layout.shape,
        layout.stride(),
    )
