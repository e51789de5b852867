"""Device tensors as relabelled host tensors, and the count of their bytes."""

import os
import re
import weakref
from collections.abc import Sequence
from os import getpid
from typing import Any

import psutil
import torch

from pytest_hwmatrix._model.backends import SIMULATED_MASK
from pytest_hwmatrix._simulate.device import private
from pytest_hwmatrix._simulate.device.aliases import CPU
from pytest_hwmatrix._simulate.limits import OTHER_LAYOUTS, SimulationLimitError


class Memory:
    def __init__(self, name: str, capacities: Sequence[int | None]) -> None:
        count = len(capacities)
        self.name, self._all, self._capacities = name, list(range(count)), capacities
        self.current = 0
        self.allocated = [0] * count
        self.peak = [0] * count
        self.total = [0] * count
        self.generators = [torch.Generator() for _ in range(count)]
        #: Those that tests have made for these devices, by address: a kernel is handed another Python object.
        self.own_generators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._live: dict[int, Any] = {}
        #: The process that has first used a device.
        self._user: int | None = None

    @property
    def visible(self) -> list[int]:
        """Each index's place in the machine. Read anew, since a rank gets its mask after the fork."""
        mask = os.environ.get(SIMULATED_MASK)
        return self._all if mask is None else [int(entry) for entry in mask.split(",")]

    @property
    def count(self) -> int:
        return len(self.visible)

    def place_of(self, device: Any) -> int:
        return self.visible[self.index_of(device)]

    def capacity_of(self, device: Any) -> int:
        return self._capacities[self.place_of(device)] or psutil.virtual_memory().total

    def explain_if_out_of_memory(self, error: RuntimeError, index: int) -> None:
        """Where the host had no room for a device's tensor: a limit, unless the device would have had none either."""
        if asked := re.search(r"DefaultCPUAllocator: .* allocate (\d+) bytes", str(error)):
            if int(asked[1]) <= self.capacity_of(index):
                raise SimulationLimitError("more memory than the host has") from None
            raise torch.OutOfMemoryError(f"{self.name} out of memory. Tried to allocate {asked[1]} bytes.") from None

    @property
    def is_in_bad_fork(self) -> bool:
        return self._user not in (None, getpid())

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
            raise SimulationLimitError(OTHER_LAYOUTS)
        if private.is_virtual_zero(host):
            host = torch.zeros(host.shape, dtype=host.dtype, device=CPU)
        elif host.is_conj() or host.is_neg():
            host = host.resolve_conj().resolve_neg()
        if self.is_in_bad_fork:
            raise RuntimeError(f"Cannot re-initialize {self.name} in forked subprocess. Use the 'spawn' start method")
        storage, self._user = host.untyped_storage(), getpid()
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
        self.total[index] += size
        self.peak[index] = max(self.peak[index], self.allocated[index])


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
