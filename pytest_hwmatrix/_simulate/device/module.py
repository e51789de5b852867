"""`torch.<name>`, with the functions that `torch.cuda` users expect."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from pytest_hwmatrix._simulate.device.limits import SimulationLimitError, refusing
from pytest_hwmatrix._simulate.device.memory import Memory
from pytest_hwmatrix._simulate.device.patches import follow_current_device
from pytest_hwmatrix._simulate.device.streams import Event, Stream


class DeviceModule(types.ModuleType):
    def __init__(self, memory: Memory) -> None:
        super().__init__(f"torch.{memory.name}")
        self._memory = memory
        self._follows_current = False
        self.Stream, self.Event = Stream, Event
        self.stream = self.current_stream = self.default_stream = Stream
        # Random operators draw from the CPU's generator.
        self.manual_seed = self.manual_seed_all = torch.default_generator.manual_seed
        self.seed = self.seed_all = torch.default_generator.seed
        self.initial_seed = torch.default_generator.initial_seed
        self.memory_reserved, self.max_memory_reserved = self.memory_allocated, self.max_memory_allocated

    def __getattr__(self, name: str) -> Any:
        raise _MissingAttributeError(f"{self.__name__}.{name} is not simulated")

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def is_bf16_supported(self, including_emulation: bool = True) -> bool:
        return True

    def get_amp_supported_dtype(self) -> list[Any]:
        return [torch.float16, torch.bfloat16]

    def _is_in_bad_fork(self) -> bool:
        return False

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

    def empty_cache(self) -> None:
        """Nothing is cached."""

    def can_device_access_peer(self, device: Any, peer: Any) -> bool:
        return self._memory.index_of(device) != self._memory.index_of(peer)

    def get_device_name(self, device: Any = None) -> str:
        self._memory.index_of(device)
        return f"Simulated {self._memory.name}"

    def get_device_properties(self, device: Any = None) -> Any:
        return types.SimpleNamespace(name=self.get_device_name(device), total_memory=psutil.virtual_memory().total)

    def mem_get_info(self, device: Any = None) -> tuple[int, int]:
        total = psutil.virtual_memory().total
        return max(0, total - self.memory_allocated(device)), total

    def memory_allocated(self, device: Any = None) -> int:
        return self._memory.allocated[self._memory.index_of(device)]

    def max_memory_allocated(self, device: Any = None) -> int:
        return self._memory.peak[self._memory.index_of(device)]

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        self._memory.peak[self._memory.index_of(device)] = self.memory_allocated(device)

    def memory_stats(self, device: Any = None) -> dict[str, Any]:
        counts = {"current": self.memory_allocated(device), "peak": self.max_memory_allocated(device)}
        return {f"{kind}_bytes.all.{when}": counts[when] for kind in ("allocated", "reserved") for when in counts}

    def get_rng_state(self, device: Any = None) -> Any:
        return torch.get_rng_state()

    def set_rng_state(self, state: Any, device: Any = None) -> None:
        torch.set_rng_state(state)

    def get_rng_state_all(self) -> list[Any]:
        return [torch.get_rng_state()] * self._memory.count

    def set_rng_state_all(self, states: list[Any]) -> None:
        torch.set_rng_state(states[0])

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
            "resetAccumulatedStats": self.synchronize,
            "getDeviceCapability": refusing("device capabilities are not simulated"),
        }


class _MissingAttributeError(AttributeError):
    """An `AttributeError`, since libraries probe device modules with `hasattr`."""

    def __init__(self, what: str) -> None:
        super().__init__(str(SimulationLimitError(what)))
