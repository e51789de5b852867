"""`torch.<name>`, with the functions that users of `torch.cuda` expect."""

import contextlib
import time
import types
from collections.abc import Iterator
from typing import Any

import torch

from pytest_hwmatrix._model.inventory import Backend
from pytest_hwmatrix._simulate.device.extension.memory import Memory
from pytest_hwmatrix._simulate.device.extension.patches import follow_current_device
from pytest_hwmatrix._simulate.limits import CAPABILITIES, MissingFunctionError, lacking


class DeviceModule(types.ModuleType):
    """The device's counterpart of `torch.cuda`. Each public method does what its namesake does there."""

    def __init__(self, memory: Memory, backend: Backend) -> None:
        """Make the module for the devices of `backend`, whose state is in `memory`."""
        super().__init__(f"torch.{memory.name}")
        self._memory = memory
        self._backend = backend
        self._follows_current = False
        self.Event = Event
        self.Stream = Stream
        # All streams are alike, so each of these functions just makes one.
        self.stream = Stream
        self.current_stream = Stream
        self.default_stream = Stream
        # Nothing is cached, so no more is reserved than is allocated.
        self.memory_reserved = self.memory_allocated
        self.max_memory_reserved = self.max_memory_allocated

    def __getattr__(self, name: str) -> Any:
        """Raise a limit for a name that only `torch.cuda` has. One that it lacks too is a typo, and no limit."""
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
        """Only check the device's index, since every operator has finished when it returns."""
        self._memory.index_of(device)

    def utilization(self, device: Any = None) -> int:
        self._memory.index_of(device)
        return 0

    def empty_cache(self) -> None:
        """Do nothing, since nothing is cached."""

    def can_device_access_peer(self, device: Any, peer: Any) -> bool:
        places = sorted([self._memory.place_of(device), self._memory.place_of(peer)])
        return tuple(places) in (self._backend.peers or ())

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
        memory = self._memory
        index = memory.index_of(device)
        counts = {"current": memory.allocated[index], "peak": memory.peak[index], "allocated": memory.total[index]}
        return {"allocated_bytes": {"all": counts}, "reserved_bytes": {"all": counts}}

    def memory_stats(self, device: Any = None) -> dict[str, Any]:
        flat = {}
        for kind, pools in self.memory_stats_as_nested_dict(device).items():
            for counter, count in pools["all"].items():
                flat[f"{kind}.all.{counter}"] = count
        return flat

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
        """Return what `torch.accelerator` is to call.

        torch's own versions need an allocator, and know only device 0.
        """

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


class _AlwaysFinished:
    """A stream or an event on a device that has no queue, so that there is never anything to wait for."""

    def __init__(self, *args: Any, **options: Any) -> None:
        """Accept whatever `torch.cuda`'s class would."""

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        """Return at once."""

    wait = synchronize
    wait_event = synchronize
    wait_stream = synchronize


class Event(_AlwaysFinished):
    """An event that times the host, since that is where the operators run."""

    _recorded = 0.0

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._recorded - self._recorded)


class Stream(_AlwaysFinished):
    """A stream that orders nothing, since every operator has finished when it returns."""

    #: From torch 2.16 on, FSDP makes a `torch.Stream` of these. The last is the number of the extension's device type.
    stream_id = 0
    device_index = 0
    device_type = 20

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        """Do nothing, since there is no current stream to put back."""
