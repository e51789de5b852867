"""The shim's functions and counters, through ctypes."""

import ctypes
from typing import Any

import psutil

from pytest_hwmatrix._model.simulation import Simulation, shim_path
from pytest_hwmatrix._simulate.limits import CAPABILITIES, lacking

_SEGMENT = 2 << 20


def _fields(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Rules(ctypes.Structure):
    _fields_ = _fields("is_metadata_only is_strict waits host_arguments missing_dtypes widened_dtypes")


class _Counters(ctypes.Structure):
    _fields_ = _fields("capacity bytes peak reserved peak_reserved total blocks touched refusals")


class _State(ctypes.Structure):
    _fields_ = _fields("count started bad_fork host_bytes_left")


class Shim:
    def __init__(self, simulation: Simulation) -> None:
        self._library = library = ctypes.PyDLL(str(shim_path()))
        library.get_state.restype, library.get_usage.restype = ctypes.POINTER(_State), ctypes.POINTER(_Counters)
        library.take_limit.restype, library.default_generator.restype = ctypes.c_char_p, ctypes.py_object
        library.install(simulation.device_type.encode(), len(simulation.devices))
        self.state, self.usage = library.get_state().contents, library.get_usage()
        self.state.host_bytes_left = psutil.virtual_memory().total // 2
        for device in simulation.devices:
            self.usage[device.index].capacity = device.memory_bytes or psutil.virtual_memory().total

    def run_on_host(self, operator: str, rules: Rules) -> None:
        self._library.run_on_host(operator.encode(), ctypes.byref(rules))

    def default_generator(self, index: int) -> Any:
        return self._library.default_generator(index)

    def take_limit(self) -> str | None:
        return (self._library.take_limit() or b"").decode() or None

    def memory_info(self, index: int) -> tuple[int, int]:
        """(free, total)"""
        usage = self._usage_of(index)
        return max(0, usage.capacity - _in_segments(usage.reserved)), usage.capacity

    def memory_stats(self, index: int) -> dict[str, Any]:
        """In the caching allocator's form. What has been freed stays reserved until `empty_cache`."""
        usage = self._usage_of(index)
        in_use = _statistic(usage.bytes, usage.peak, usage.total)
        blocks = _statistic(usage.blocks, usage.blocks, usage.blocks)
        reserved = _statistic(*map(_in_segments, (usage.reserved, usage.peak_reserved, usage.peak_reserved)))
        return {
            **dict.fromkeys(("allocated_bytes", "active_bytes", "requested_bytes"), in_use),
            **dict.fromkeys(("allocation", "active", "segment"), blocks),
            **dict.fromkeys(("inactive_split", "inactive_split_bytes"), _statistic(0, 0, 0)),
            **dict.fromkeys(("oversize_allocations", "oversize_segments"), _statistic(0, 0, 0)["all"]),
            "reserved_bytes": reserved,
            "num_alloc_retries": 0,
            "num_ooms": usage.refusals,
            "max_split_size": -1,
        }

    def reset_peaks(self, index: int) -> None:
        usage = self._usage_of(index)
        usage.peak, usage.peak_reserved = usage.bytes, usage.reserved

    def reset_totals(self, index: int) -> None:
        usage = self._usage_of(index)
        usage.total = usage.refusals = 0

    def empty_cache(self) -> None:
        for index in range(self.state.count):
            self.usage[index].reserved = self.usage[index].bytes

    def accelerator_hooks(self) -> dict[str, Any]:
        """What `torch.accelerator` would ask a caching allocator."""
        return {
            "isAllocatorInitialized": lambda: True,
            "emptyCache": self.empty_cache,
            "emptyHostCache": lambda: None,
            "getDeviceStats": self.memory_stats,
            "getMemoryInfo": self.memory_info,
            "resetPeakStats": self.reset_peaks,
            "resetAccumulatedStats": self.reset_totals,
            "getDeviceCapability": lacking(CAPABILITIES),
        }

    def _usage_of(self, index: int) -> Any:
        if not 0 <= index < self.state.count:
            raise RuntimeError(f"Invalid device argument {index}")
        return self.usage[index]


def _in_segments(size: int) -> int:
    return -(-size // _SEGMENT) * _SEGMENT


def _statistic(current: int, peak: int, total: int) -> dict[str, dict[str, int]]:
    counts = {"current": current, "peak": peak, "allocated": total, "freed": total - current}
    return {"all": counts, "large_pool": counts, "small_pool": dict.fromkeys(counts, 0)}
