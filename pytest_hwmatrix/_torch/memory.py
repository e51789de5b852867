"""How much device memory a process holds. Only devices that it has already touched are asked."""

from collections.abc import Sequence

from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._torch.devices import device_module, is_started
from pytest_hwmatrix._torch.facts import attempt


def allocated(backend: str, indices: Sequence[int]) -> int | None:
    """In total. None where the backend can't tell."""
    values = _each(backend, indices, spec_of(backend).memory_query)
    return None if values is None else sum(values)


def peak(backend: str, indices: Sequence[int]) -> int | None:
    """On the fullest device, since `reset_peak`."""
    values = _each(backend, indices, "max_memory_allocated")
    return None if values is None else max(values, default=0)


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
    if not is_started(backend):
        return []
    spec = spec_of(backend)
    if not spec.indexed or spec.one_device_per_process:
        return attempt(lambda: [int(function() or 0)])
    return attempt(lambda: [int(function(index) or 0) for index in indices])
