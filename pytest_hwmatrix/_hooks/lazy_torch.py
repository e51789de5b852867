"""The hooks' calls into torch. They leave torch alone until the suite has imported it, or a test can't do without."""

import os
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType

import pytest

from pytest_hwmatrix._model.details import MemoryReading
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._names import MATRIX_FIXTURES
from pytest_hwmatrix._state import Case
from pytest_hwmatrix._vendors.lookup import vendor_of

# These frames lie around every test, and say nothing about its failure.
__tracebackhide__ = True


def has_imported_torch() -> bool:
    """Tell whether torch is imported. A test may have put None or a mock in its place."""
    return type(sys.modules.get("torch")) is ModuleType and "torch._C" in sys.modules


def make_current(item: pytest.Item, case: Case, inventory: Inventory) -> None:
    """Make a test's device the current one, as far as its vendor allows."""
    vendor = vendor_of(case.backend)
    # This stays set, as the process keeps that device.
    os.environ.update(vendor.binding(inventory, case.device_index, is_rank=False))
    if case.is_distributed:
        vendor.before_group(lambda: _set_device(item, case, inventory))
    else:
        _set_device(item, case, inventory)


def _set_device(item: pytest.Item, case: Case, inventory: Inventory) -> None:
    """Set the device. This imports torch only if the test would land on another, or not find its vendor's package."""
    loader = inventory.backend(case.backend).loader
    names_a_device = not MATRIX_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
    needs_its_package_loaded = names_a_device and not _loads_with_torch(loader)
    if not (has_imported_torch() or case.device_index != 0 or needs_its_package_loaded):
        return
    from pytest_hwmatrix._torch import devices

    devices.ensure_backend(case.backend, loader)
    devices.remember_functions(case.backend)
    if devices.current_index(case.backend) != case.device_index:
        devices.make_current(case.backend, case.device_index)


def _loads_with_torch(loader: str | None) -> bool:
    """Tell whether `import torch` is enough for a backend: it is built in, or torch will call its entry point."""
    if loader is None:
        return True
    is_entry_point = ":" in loader
    return is_entry_point and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1"


def has_started(backend: str) -> bool:
    """Tell whether this process has initialised the backend."""
    if not has_imported_torch():
        return False
    from pytest_hwmatrix._torch import devices

    return devices.is_started(backend)


def read_memory(backend: str, indices: Sequence[int]) -> MemoryReading:
    """Read the allocator's counters for these devices."""
    if not has_imported_torch() or not indices:
        return MemoryReading()
    from pytest_hwmatrix._torch import devices

    return devices.read_memory(backend, indices)


def read_memory_if_started(backend: str, indices: Sequence[int]) -> MemoryReading:
    """Read the counters of a backend that is not the test's own, without the risk of starting it."""
    if not has_imported_torch():
        return MemoryReading()
    from pytest_hwmatrix._torch import devices

    devices.remember_functions(backend)
    if not devices.is_known_to_have_started(backend):
        return MemoryReading()
    return devices.read_memory(backend, indices)


def give_back_memory(backends: Iterable[str]) -> None:
    """Empty these backends' caches, so that a card whose lease is free has its memory free too."""
    if not has_imported_torch():
        return
    from pytest_hwmatrix._torch import devices

    for backend in backends:
        devices.give_back_memory(backend)
