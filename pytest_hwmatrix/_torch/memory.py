"""How much device memory a process holds. Only devices that it has already touched are asked."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.sizes import MemoryReading
from pytest_hwmatrix._torch.devices import device_module, is_started
from pytest_hwmatrix._torch.facts import attempt


def read(backend: str, indices: Sequence[int]) -> MemoryReading:
    module = device_module(backend)
    if module is None or not is_started(backend):
        return MemoryReading()
    try:
        counters = [_counters(module, index) for index in indices]
        marks = tuple([(each["allocated"], each["peak"]) for each in counters]) if _counts_allocations() else None
        return MemoryReading(
            sum([each["current"] for each in counters]), max([each["peak"] for each in counters]), marks
        )
    except (AttributeError, KeyError, TypeError, RuntimeError):  # its statistics are not like CUDA's
        current = _each(backend, indices, spec_of(backend).memory_query)
        peaks = _each(backend, indices, "max_memory_allocated")
        return MemoryReading(sum(current) if current else None, max(peaks) if peaks else None, None)


def _counters(module: Any, index: int) -> Any:
    """The nested form takes a tenth of the time, and this runs three times for every test."""
    if hasattr(module, "memory_stats_as_nested_dict"):
        return module.memory_stats_as_nested_dict(index)["allocated_bytes"]["all"]
    flat = module.memory_stats(index)
    return {name: flat[f"allocated_bytes.all.{name}"] for name in ("current", "peak", "allocated")}


@functools.cache
def _counts_allocations() -> bool:
    """Only torch's caching allocator does."""
    return not any(
        (re.fullmatch(r"PYTORCH_NO_\w+_MEMORY_CACHING", name) and value not in ("", "0"))
        or (name.endswith("ALLOC_CONF") and "MallocAsync" in value)
        for name, value in os.environ.items()
    )


def reset_peak(backend: str, indices: Sequence[int]) -> None:
    _each(backend, indices, "reset_peak_memory_stats")


def give_back(backend: str) -> None:
    """torch keeps freed memory for itself, where no other process can have it. Starts no backend."""
    if is_started(backend) and hasattr(device_module(backend), "empty_cache"):
        attempt(device_module(backend).empty_cache)


def _each(backend: str, indices: Sequence[int], name: str) -> list[int] | None:
    function = getattr(device_module(backend), name, None)
    if function is None:
        return None
    spec = spec_of(backend)
    if not spec.indexed or spec.one_device_per_process:
        return attempt(lambda: [int(function() or 0)])
    return attempt(lambda: [int(function(index) or 0) for index in indices])
