"""Device tensors as relabelled host tensors, and any operator on their CPU aliases, checked as hardware would."""

import functools
import mmap
import os
import re
import weakref
from collections.abc import Sequence
from os import getpid
from typing import Any, NamedTuple

import psutil
import torch

from pytest_hwmatrix._model.backends import SIMULATED_MASK
from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.substitutes import HOST_ARGUMENTS
from pytest_hwmatrix._simulate.device.torch_internals import CPU, on_host
from pytest_hwmatrix._simulate.limits import HALF_KERNEL, OTHER_LAYOUTS, SimulationLimitError

# A placement error then ends at the user's line, as it does on hardware.
__tracebackhide__ = True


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
        self._is_used: bytearray | mmap.mmap = bytearray(1)

    def report_use(self, flag: mmap.mmap) -> None:
        self._is_used = flag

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
        if torch_internals.is_virtual_zero(host):
            host = torch.zeros(host.shape, dtype=host.dtype, device=CPU)
        elif host.is_conj() or host.is_neg():
            host = host.resolve_conj().resolve_neg()
        if self.is_in_bad_fork:
            raise RuntimeError(f"Cannot re-initialize {self.name} in forked subprocess. Use the 'spawn' start method")
        storage, self._user = host.untyped_storage(), getpid()
        self._is_used[0] = True
        self._count(storage, index)
        # The whole storage crosses, so that offsets and strides mean the same on both sides.
        whole = torch_internals.relabel(torch.empty(0, dtype=host.dtype, device=CPU).set_(storage), index)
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
    return torch_internals.run_cpu_kernel(
        torch.ops.aten.set_.source_Storage_storage_offset,
        tensor,
        storage,
        layout.storage_offset(),
        layout.shape,
        layout.stride(),
    )


class _Plan(NamedTuple):
    names: tuple[str, ...]
    written: frozenset[str]
    tensors: frozenset[str]
    host_allowed: frozenset[str]
    metadata_only: bool


@functools.cache
def _plan(operator: Any) -> _Plan:
    schema = torch_internals.schema_of(operator)
    name = schema.name.partition("::")[2]
    return _Plan(
        names=tuple(argument.name for argument in schema.arguments),
        written=frozenset(each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write),
        tensors=frozenset(each.name for each in schema.arguments if str(each.type) == "Tensor"),
        host_allowed=frozenset(HOST_ARGUMENTS.get(name, ())),
        metadata_only=operator.is_view or name in ("set_", "is_set_to"),
    )


class OperatorCall:
    """One call of an operator."""

    def __init__(self, memory: Memory, operator: Any) -> None:
        self._memory, self._operator, self._plan = memory, operator, _plan(operator)
        self._index: int | None = None
        #: (alias, device tensor) for each argument, by the alias's id.
        self._aliases: dict[int, tuple[Any, Any]] = {}
        self._written: list[tuple[Any, Any]] = []
        self._host_argument = False
        self._number_for_tensor = False

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._plan.metadata_only:
            return torch_internals.run_cpu_kernel(self._operator, *args, **kwargs)
        host_args = [self._down(value, name) for value, name in zip(args, self._plan.names, strict=False)]
        host_kwargs = {name: self._down(value, name) for name, value in kwargs.items()}
        if self._host_argument:
            self._refuse_mix("cpu")
        if "generator" in self._plan.names:
            self._choose_generator(host_args, host_kwargs)
        try:
            result = self._compute(host_args, host_kwargs)
        except RuntimeError as error:
            if "from the 'CPU' backend" in str(error):
                raise SimulationLimitError(f"{self._operator}, which has no CPU kernel") from None
            if re.search("FFT doesn't support tensors|not implemented for 'ComplexHalf'", str(error)):
                raise SimulationLimitError(HALF_KERNEL) from None
            self._memory.explain_if_out_of_memory(error, self._index or 0)
            outputs = [name for name in kwargs if name in self._plan.written]
            if "not resizable" not in str(error):
                raise
            if not outputs:
                raise SimulationLimitError(f"{self._operator} to grow a tensor in place") from None
            # Borrowed memory can't grow, so `out=` tensors that are too small start again from nothing.
            self._written.clear()
            for name in outputs:
                host_kwargs[name] = self._down(kwargs[name].resize_(0), name)
            result = self._compute(host_args, host_kwargs)
        for alias, tensor in self._written:
            self._follow_resize(alias, tensor)
        return self._up(result)

    def _choose_generator(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        position = self._plan.names.index("generator")
        given = args[position] if position < len(args) else kwargs.get("generator")
        if given is not None and torch_internals.address_of(given) not in self._memory.own_generators:
            raise RuntimeError(
                f"Expected a '{self._memory.name}' device type for generator but found '{given.device.type}'"
            )
        if given is None and position < len(args):
            args[position] = self._memory.generators[self._index or 0]
        elif given is None:
            kwargs["generator"] = self._memory.generators[self._index or 0]

    def _compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if torch.is_autocast_enabled("cpu"):  # it is for tensors that really are on the CPU
            with torch.autocast("cpu", enabled=False):
                return self._compute(args, kwargs)
        if not self._number_for_tensor:
            return self._operator(*args, **kwargs)
        # torch hands us scalar operands as numbers, which only some tensor overloads take back.
        try:
            return self._operator.overloadpacket(*args, **kwargs)
        except RuntimeError as error:
            if "schema" not in str(error).lower():
                raise
        tensors = [
            torch.tensor(value, device=CPU) if name in self._plan.tensors and _is_number(value) else value
            for value, name in zip(args, self._plan.names, strict=False)
        ]
        return self._operator(*tensors, **kwargs)

    def _down(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            if not value.is_cpu:
                return self._alias(value, name)
            is_scalar_operand = not value.dim() and name not in self._plan.written and name not in ("target", "index")
            if not is_scalar_operand and name not in self._plan.host_allowed:
                self._host_argument = True
        elif isinstance(value, list | tuple):
            return [self._down(item, name) for item in value]
        elif isinstance(value, torch.device) and value.type == self._memory.name:
            self._note_device(self._memory.index_of(value))
            return CPU
        elif name in self._plan.tensors and _is_number(value):
            self._number_for_tensor = True
        return value

    def _alias(self, tensor: Any, name: str) -> Any:
        if tensor.is_meta:
            self._refuse_mix("meta")
        self._note_device(tensor.get_device())
        alias = on_host(tensor)
        self._aliases[id(alias)] = (alias, tensor)
        if name in self._plan.written:
            self._written.append((alias, tensor))
        return alias

    def _note_device(self, index: int) -> None:
        if self._index not in (None, index):
            self._refuse_mix(f"{self._memory.name}:{index}")
        self._index = index

    def _refuse_mix(self, other: str) -> None:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{self._memory.name}:{self._index or 0} and {other}! (in {self._operator})"
        )

    def _follow_resize(self, alias: Any, tensor: Any) -> None:
        if alias.shape == tensor.shape and alias.stride() == tensor.stride():
            return
        storage = tensor.untyped_storage()
        if alias.untyped_storage().data_ptr() != storage.data_ptr():
            if (tensor.storage_offset() + alias.numel()) * alias.element_size() <= storage.nbytes():
                on_host(tensor.resize_(alias.shape)).copy_(alias)  # an emptied view still writes to its base
                return
            storage = self._memory.adopt_storage(alias.untyped_storage(), tensor.get_device())
        point_at(tensor, storage, alias)

    def _up(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) in self._aliases:
                return self._aliases[id(value)][1]
            # A result that points into an argument must not outlive that borrowed memory.
            owned = value.layout != torch.strided or value.is_nested or value.untyped_storage().resizable()
            return self._memory.adopt(value if owned else value.clone(), self._index or 0)
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self._up, value))
        return value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | complex)
