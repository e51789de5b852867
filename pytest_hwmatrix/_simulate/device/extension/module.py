"""`torch.<name>` with the functions that `torch.cuda` users expect, and the calls of torch that are rerouted to it."""

import contextlib
import functools
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_hwmatrix._model.inventory import Backend
from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.extension.operators import Memory
from pytest_hwmatrix._simulate.limits import CAPABILITIES, MissingFunctionError, lacking


class DeviceModule(types.ModuleType):
    def __init__(self, memory: Memory, backend: Backend) -> None:
        super().__init__(f"torch.{memory.name}")
        self._memory, self._backend = memory, backend
        self._follows_current = False
        self.Stream, self.Event = Stream, Event
        self.stream = self.current_stream = self.default_stream = Stream
        self.memory_reserved, self.max_memory_reserved = self.memory_allocated, self.max_memory_allocated

    def __getattr__(self, name: str) -> Any:
        """A name that `torch.cuda` lacks too is a typo, and no limit."""
        if hasattr(torch.cuda, name):
            raise MissingFunctionError(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[Any]:
        return [torch.float16, torch.bfloat16]

    def _is_in_bad_fork(self) -> bool:
        return self._memory.is_in_bad_fork

    def device_count(self) -> int:
        return self._memory.count

    def current_device(self) -> int:
        return self._memory.current

    def set_device(self, device: Any) -> None:
        self._memory.current = self._memory.index_of(device)
        if self._memory.current and not self._follows_current:
            self._follows_current = True
            follow_current_device(self._memory)

    @contextlib.contextmanager
    def device(self, device: Any) -> Iterator[None]:
        previous = self._memory.current
        self.set_device(device)
        try:
            yield
        finally:
            self._memory.current = previous

    def synchronize(self, device: Any = None) -> None:
        self._memory.index_of(device)

    def utilization(self, device: Any = None) -> int:
        self._memory.index_of(device)
        return 0

    def empty_cache(self) -> None:
        """Nothing is cached."""

    def can_device_access_peer(self, device: Any, peer: Any) -> bool:
        return tuple(sorted(map(self._memory.place_of, (device, peer)))) in (self._backend.peers or ())

    def get_device_name(self, device: Any = None) -> str | None:
        return self._backend.devices[self._memory.place_of(device)].name

    def get_device_properties(self, device: Any = None) -> Any:
        return types.SimpleNamespace(name=self.get_device_name(device), total_memory=self.mem_get_info(device)[1])

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        total = self._memory.capacity_of(device)
        return max(0, total - self.memory_allocated(device)), total

    def memory_allocated(self, device: Any = None) -> int:
        return self._memory.allocated[self._memory.index_of(device)]

    def max_memory_allocated(self, device: Any = None) -> int:
        return self._memory.peak[self._memory.index_of(device)]

    def reset_accumulated_memory_stats(self, device: Any = None) -> None:
        self._memory.total[self._memory.index_of(device)] = 0

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        self._memory.peak[self._memory.index_of(device)] = self.memory_allocated(device)

    def memory_stats_as_nested_dict(self, device: Any = None) -> dict[str, Any]:
        memory, index = self._memory, self._memory.index_of(device)
        counts = {"current": memory.allocated[index], "peak": memory.peak[index], "allocated": memory.total[index]}
        return {"allocated_bytes": {"all": counts}, "reserved_bytes": {"all": counts}}

    def memory_stats(self, device: Any = None) -> dict[str, Any]:
        nested = self.memory_stats_as_nested_dict(device)
        return {f"{kind}.all.{when}": count for kind in nested for when, count in nested[kind]["all"].items()}

    def manual_seed(self, seed: int) -> None:
        self._generator(None).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        for generator in self._memory.generators:
            generator.manual_seed(seed)

    def seed(self) -> None:
        self._generator(None).seed()

    def seed_all(self) -> None:
        self.manual_seed_all(self._generator(None).seed())

    def initial_seed(self) -> int:
        return int(self._generator(None).initial_seed())

    def get_rng_state(self, device: Any = None) -> Any:
        return self._generator(device).get_state()

    def set_rng_state(self, state: Any, device: Any = None) -> None:
        self._generator(device).set_state(state)

    def get_rng_state_all(self) -> list[Any]:
        return [generator.get_state() for generator in self._memory.generators]

    def set_rng_state_all(self, states: list[Any]) -> None:
        for generator, state in zip(self._memory.generators, states, strict=False):
            generator.set_state(state)

    def _generator(self, device: Any) -> Any:
        return self._memory.generators[self._memory.index_of(device)]

    def accelerator_hooks(self) -> dict[str, Any]:
        """What `torch.accelerator` calls. torch's own versions need an allocator, and know only device 0."""

        def exchange(index: int) -> int:
            previous = self.current_device()
            self.set_device(index)
            return previous

        return {
            "getDeviceIndex": self.current_device,
            "setDeviceIndex": self.set_device,
            "exchangeDevice": exchange,
            "maybeExchangeDevice": exchange,
            "synchronizeDevice": self.synchronize,
            "isAllocatorInitialized": self.is_initialized,
            "emptyCache": self.empty_cache,
            "emptyHostCache": self.empty_cache,
            "getDeviceStats": self.memory_stats,
            "getMemoryInfo": self.mem_get_info,
            "resetPeakStats": self.reset_peak_memory_stats,
            "resetAccumulatedStats": self.reset_accumulated_memory_stats,
            "getDeviceCapability": lacking(CAPABILITIES),
        }


class _Done:
    def __init__(self, *args: Any, **options: Any) -> None:
        """Takes whatever `torch.cuda`'s class would."""

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        """Returns at once."""

    wait = wait_event = wait_stream = synchronize


class Event(_Done):
    _recorded = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._recorded - self._recorded)


class Stream(_Done):
    #: From torch 2.16 on, FSDP makes a `torch.Stream` of these. The last is the number of the extension's device type.
    stream_id, device_index, device_type = 0, 0, 20

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        """There is no current stream to put back."""


def patch_torch(memory: Memory) -> None:
    _patch_generator(memory)
    torch_internals.wrap_backward(_on_this_thread)
    torch.Tensor.pin_memory = lambda tensor, device=None: _pinned(tensor)
    torch.Tensor.is_pinned = lambda tensor, device=None: hasattr(tensor.untyped_storage(), "was_pinned")
    torch.Tensor.record_stream = lambda tensor, stream: None  # torch's own takes only its own class of stream
    torch.Tensor.new = _on_own_device(torch.Tensor.new, memory)
    torch.Tensor.new_tensor = _on_own_device(torch.Tensor.new_tensor, memory)


def follow_current_device(memory: Memory) -> None:
    """These ask C++ for the current device, which always says 0. Needed only once another is made current."""

    def resolve(value: Any) -> Any:
        bare = isinstance(value, str | torch.device) and str(value) == memory.name
        return torch.device(memory.name, memory.current) if bare else value

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def with_current_device(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return function(*map(resolve, args), **{name: resolve(value) for name, value in kwargs.items()})

        return with_current_device

    torch_internals.remember_factories()
    for owner, name in ((torch.Tensor, "to"), (torch, "tensor"), (torch, "as_tensor"), (torch, "asarray")):
        setattr(owner, name, wrap(getattr(owner, name)))
    torch_internals.allow_on_lazy_parameters(torch.Tensor.to)


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """The engine has a worker thread for device 0 only."""

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    return run


def _on_own_device(new: Callable[..., Any], memory: Memory) -> Callable[..., Any]:
    @functools.wraps(new)
    def new_like(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        created = new(tensor, *args, **kwargs)
        if tensor.device.type == memory.name and kwargs.get("device") is None and created.device != tensor.device:
            return created.detach().to(tensor.device).requires_grad_(created.requires_grad)
        return created

    return new_like


def _pinned(tensor: Any) -> Any:
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    pinned.untyped_storage().was_pinned = True
    return pinned


def _patch_generator(memory: Memory) -> None:
    stock = torch.Generator

    class AnyGenerator(type(stock)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock)

    class Generator(stock, metaclass=AnyGenerator):  # type: ignore[misc,valid-type]
        """A CPU generator that says it is on the simulated device."""

        def __new__(cls, device: Any = "cpu") -> Any:
            if torch.device(device).type != memory.name:
                return stock(device)
            generator = super().__new__(cls, "cpu")
            generator.device = torch.device(memory.name, memory.index_of(device))
            memory.own_generators[torch_internals.address_of(generator)] = generator
            return generator

        device: Any = None

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"  # where pickle looks for it
    torch.Generator = Generator
