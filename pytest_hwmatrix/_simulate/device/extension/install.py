"""Puts a device written in Python into torch's one slot for an extension."""

from typing import Any

import torch

from pytest_hwmatrix._model.oldest_torch import OLDEST_TO_SIMULATE
from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.device import private
from pytest_hwmatrix._simulate.device.extension.kernels import KEY, register_kernels
from pytest_hwmatrix._simulate.device.extension.memory import Memory
from pytest_hwmatrix._simulate.device.extension.module import DeviceModule
from pytest_hwmatrix._simulate.device.extension.patches import patch_torch
from pytest_hwmatrix._torch.private import extension_slot_owner


def register(simulation: Simulation) -> tuple[str, list[Any]]:
    """Returns the dispatch key, and what has to stay alive."""
    if hook := private.missing_simulation_hook():
        raise RuntimeError(
            f"torch {torch.__version__} lacks {hook}; simulation needs torch {OLDEST_TO_SIMULATE} or later."
        )
    if owner := extension_slot_owner():
        raise RuntimeError(f"torch has room for one such backend, and this process already has {owner}.")
    memory = Memory(simulation.device_type, [device.memory_bytes for device in simulation.devices])
    module = DeviceModule(memory, simulation.machine.backend(simulation.backend))
    private.register_python_backend(memory.name, module)
    kept = register_kernels(memory)
    private.override_accelerator_hooks(module.accelerator_hooks())
    patch_torch(memory)
    if torch.distributed.is_available():
        torch.distributed.Backend.backend_capability["gloo"].append(memory.name)
        torch.distributed.Backend.default_device_backend_map[memory.name] = "gloo"
    return KEY, kept
