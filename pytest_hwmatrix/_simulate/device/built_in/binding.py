"""The shim's functions and counters, through ctypes."""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import Any

import psutil
import torch

from pytest_hwmatrix._model.simulation import Simulation, shim_path
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.limits import CAPABILITIES, lacking
from pytest_hwmatrix._torch.frames import caller
from pytest_hwmatrix._torch.private import never_compiled

__tracebackhide__ = True
_SEGMENT = 2 << 20
_STARTED_IN = os.getcwd() + os.sep


def _fields(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Rules(ctypes.Structure):
    """As in `call.h`."""

    IN_DETERMINISTIC_MODE, ALWAYS = 1, 2
    _fields_ = _fields(
        "is_view is_metadata_only is_strict host_arguments missing_dtypes widened_dtypes waits is_inspected "
        "is_indexed asserted_arguments harmless_value adapted_arguments written_arguments"
    )


class _Counters(ctypes.Structure):
    _fields_ = _fields("capacity forbidden bytes peak reserved peak_reserved total blocks touched refusals")


class _State(ctypes.Structure):
    _fields_ = _fields("count started bad_fork host_bytes_left watches_streams sync_debug_mode is_used")


class Shim:
    def __init__(self, simulation: Simulation) -> None:
        self._library = library = ctypes.PyDLL(str(shim_path()))
        library.get_state.restype, library.get_usage.restype = ctypes.POINTER(_State), ctypes.POINTER(_Counters)
        library.default_generator.restype = ctypes.py_object
        library.install(simulation.device_type.encode(), len(simulation.devices))
        library.settle.restype, library.is_current_stream_capturing.restype = ctypes.c_char_p, ctypes.c_bool
        self._namespace = f"hwmatrix_{simulation.device_type}"
        self._answers = torch.library.Library(self._namespace, "FRAGMENT")
        self.answer("line() -> str", _users_line)
        self.state, self.usage = library.get_state().contents, library.get_usage()
        self.state.host_bytes_left = psutil.virtual_memory().total // 2
        for device in simulation.devices:
            self.usage[device.index].capacity = device.memory_bytes or psutil.virtual_memory().total

    def run_on_host(self, operator: str, rules: Rules) -> None:
        self._library.run_on_host(operator.encode(), ctypes.byref(rules))

    def answer(self, schema: str, function: Callable[..., Any]) -> None:
        """A question that the shim asks."""
        self._answers.impl(self._answers.define(schema), never_compiled(function), "CPU")

    def call(self, name: str, *arguments: Any) -> Any:
        """One of the shim's own operators, unseen by dispatch modes."""
        return torch_internals.run_cpu_kernel(torch_internals.aten_operator(name, self._namespace), *arguments)

    def note_use(self, tensor: Any, writes: bool, operation: str) -> None:
        """On the current stream. Raises if that is a race."""
        self.call("note_use", tensor, writes, operation)

    def is_capturing(self) -> bool:
        return bool(self._library.is_current_stream_capturing())

    def forget_graph(self, number: int) -> None:
        self._library.forget_graph(ctypes.c_int64(number))

    def settle(self) -> str | None:
        """Finishes all work, and replaces a context that has been lost. Returns why it was."""
        return self._library.settle().decode(errors="replace") or None

    def watch_streams(self, from_now: bool) -> None:
        """Otherwise that starts with the first use of a second stream."""
        self.state.watches_streams = from_now

    def report_use(self, flag: mmap.mmap) -> None:
        self._is_used = ctypes.c_int64.from_buffer(flag)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._is_used))  # tensors are still used as Python shuts down
        self.state.is_used = ctypes.addressof(self._is_used)

    def set_memory_fraction(self, fraction: float, index: int) -> None:
        usage = self._usage_of(index)
        usage.forbidden = round(usage.capacity * (1 - fraction))

    def memory_fraction(self, index: int) -> float:
        usage = self._usage_of(index)
        return float(round(1 - usage.forbidden / usage.capacity, 9))

    def default_generator(self, index: int) -> Any:
        return self._library.default_generator(index)

    def log_to(self, path: str) -> None:
        """Have it append its limits and findings to this file. An empty path stops that."""
        self._library.log_to(os.fsencode(path))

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
            if self.usage[index].reserved > self.usage[index].bytes:
                self._library.note_free(index)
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


def _users_line() -> str:
    path, line, _ = caller()
    return printable(f"{path.removeprefix(_STARTED_IN)}:{line}")


def _in_segments(size: int) -> int:
    return -(-size // _SEGMENT) * _SEGMENT


def _statistic(current: int, peak: int, total: int) -> dict[str, dict[str, int]]:
    counts = {"current": current, "peak": peak, "allocated": total, "freed": total - current}
    return {"all": counts, "large_pool": counts, "small_pool": dict.fromkeys(counts, 0)}
