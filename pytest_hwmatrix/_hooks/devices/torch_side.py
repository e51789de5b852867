"""The calls from pytest's side into torch, which is imported only once a test has done so."""

import functools
import importlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import pytest

from pytest_hwmatrix._hooks.state import Case
from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._vocabulary import MATRIX_FIXTURES


@functools.cache
def torch_side(name: str) -> Any:
    """A module of `_torch`. An import statement is too slow for every test."""
    return importlib.import_module(f"pytest_hwmatrix._torch.{name}")


def make_current(item: pytest.Item, case: Case, inventory: Inventory) -> None:
    """Imports torch only if the test would otherwise land on another device, or not find its vendor's package."""
    spec, loader = spec_of(case.backend), inventory.backend(case.backend).loader
    if spec.group_before_device and case.is_distributed:
        return  # the group picks the device, and refuses to start after anything else has
    if spec.one_device_per_process:  # this stays, as the process keeps that device
        from pytest_hwmatrix._process.environment import binding

        os.environ.update(binding(inventory, case.backend, case.device_index, is_rank=False))
    autoloads = loader is None or (":" in loader and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1")
    names_a_device = not MATRIX_FIXTURES.isdisjoint(getattr(item, "fixturenames", ()))
    if "torch" in sys.modules or case.device_index != 0 or (names_a_device and not autoloads):
        devices = torch_side("devices")
        torch_side("loading").ensure_backend(case.backend, loader)
        devices.remember_functions(case.backend)
        if devices.current_index(case.backend) != case.device_index:
            devices.make_current(case.backend, case.device_index)


def has_started(backend: str) -> bool:
    return "torch" in sys.modules and bool(torch_side("devices").is_started(backend))


def give_back_memory(backends: Iterable[str]) -> None:
    """So that a card whose lease is free has its memory free too."""
    if "torch" in sys.modules:
        for backend in backends:
            torch_side("memory").give_back(backend)
