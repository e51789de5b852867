"""The memory of a device written in Python. Its tensors are host tensors that have been given another label."""

import mmap
import os
import re
import weakref
from collections.abc import Sequence
from os import getpid
from typing import Any

import psutil
import torch

from pytest_hwmatrix._model.backends import SIMULATED_MASK
from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.torch_internals import CPU
from pytest_hwmatrix._simulate.limits import OTHER_LAYOUTS, SimulationLimitError

__tracebackhide__ = True


class Memory:
    """The state of the simulated devices in this process: their memory, their generators, and which is current."""

    def __init__(self, name: str, capacities: Sequence[int | None]) -> None:
        """Start with nothing allocated. `name` is the device type, and `capacities` has each device's bytes."""
        count = len(capacities)
        self.name = name
        self._all = list(range(count))
        self._capacities = capacities
        self.current = 0
        #: Bytes by device: those in use, the most that have been in use, and all that have ever been allocated.
        self.allocated = [0] * count
        self.peak = [0] * count
        self.total = [0] * count
        self.generators = [torch.Generator() for _ in range(count)]
        #: The generators that tests have made for these devices, by address: a kernel is handed another Python object.
        self.own_generators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: A weak reference to each storage that has been counted, by its id.
        self._live: dict[int, Any] = {}
        #: The process that has first used a device.
        self._user_pid: int | None = None
        self._is_used: bytearray | mmap.mmap = bytearray(1)

    def report_use(self, flag: mmap.mmap) -> None:
        """Set this flag whenever a device tensor is made, from now on."""
        self._is_used = flag

    @property
    def visible(self) -> list[int]:
        """Each index's place in the machine. It is read anew, since a rank gets its mask after the fork."""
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
        """Raise another error if this one says that the host had no room for a device's tensor.

        That is a limit, unless the device would have had no room either.
        """
        asked = re.search(r"DefaultCPUAllocator: .* allocate (\d+) bytes", str(error))
        if not asked:
            return
        size = int(asked[1])
        if size <= self.capacity_of(index):
            raise SimulationLimitError("more memory than the host has") from None
        raise torch.OutOfMemoryError(f"{self.name} out of memory. Tried to allocate {size} bytes.") from None

    @property
    def is_in_bad_fork(self) -> bool:
        return self._user_pid not in (None, getpid())

    def index_of(self, device: Any) -> int:
        """Return the index of whatever `torch.cuda`'s functions take: None, an index, a string or a device."""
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
        if torch_internals.is_virtual_zero(host):
            host = torch.zeros(host.shape, dtype=host.dtype, device=CPU)
        elif host.is_conj() or host.is_neg():
            host = host.resolve_conj().resolve_neg()
        if self.is_in_bad_fork:
            raise RuntimeError(f"Cannot re-initialize {self.name} in forked subprocess. Use the 'spawn' start method")
        self._user_pid = getpid()
        self._is_used[0] = True
        storage = host.untyped_storage()
        self._count(storage, index)
        # The whole storage crosses, so that offsets and strides mean the same on both sides.
        whole = torch_internals.relabel(torch.empty(0, dtype=host.dtype, device=CPU).set_(storage), index)
        return point_at(whole, whole.untyped_storage(), host)

    def adopt_storage(self, host: Any, index: int) -> Any:
        """Turn a CPU storage that nobody else holds into a device storage."""
        return self.adopt(torch.empty(0, dtype=torch.uint8, device=CPU).set_(host), index).untyped_storage()

    def _count(self, storage: Any, index: int) -> None:
        """Count a storage as allocated on that device, until it is freed."""
        key = id(storage)
        size = storage.nbytes()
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
    return torch_internals.run_cpu_kernel(
        torch.ops.aten.set_.source_Storage_storage_offset,
        tensor,
        storage,
        layout.storage_offset(),
        layout.shape,
        layout.stride(),
    )
