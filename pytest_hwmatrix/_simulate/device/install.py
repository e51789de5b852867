"""Registers the simulated device with torch. There is no way to undo that."""

from typing import Any

import torch

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.device.kernels import register_kernels
from pytest_hwmatrix._simulate.device.memory import Memory
from pytest_hwmatrix._simulate.device.module import DeviceModule
from pytest_hwmatrix._simulate.device.patches import patch_torch
from pytest_hwmatrix._torch import private

_libraries: dict[Simulation, list[Any]] = {}


def install(simulation: Simulation) -> None:
    if simulation in _libraries:
        return
    if hook := private.missing_simulation_hook():
        raise RuntimeError(f"torch {torch.__version__} lacks {hook}; simulation needs torch 2.13 or later.")
    if owner := private.extension_slot_owner():
        raise RuntimeError(f"torch has room for one such backend, and this process already has {owner}.")
    memory = Memory(simulation)
    module = DeviceModule(memory)
    private.register_python_backend(simulation.name, module)
    _libraries[simulation] = register_kernels(memory)
    private.override_accelerator_hooks(module.accelerator_hooks())
    patch_torch(memory)
