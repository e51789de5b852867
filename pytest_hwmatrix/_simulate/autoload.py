"""Registers the simulated device with torch, as that is imported."""

import os
from typing import Any

from pytest_hwmatrix._model.backends import SIMULATION_VARIABLE
from pytest_hwmatrix._model.simulation import Simulation, active_simulation, shim_path
from pytest_hwmatrix._simulate.children import in_child, inheritance
from pytest_hwmatrix._simulate.real_drivers import load_stubs

#: By backend. torch's libraries unregister their kernels if they are collected.
_installed: dict[str, list[Any]] = {}


@inheritance.in_own_environment()  # a test may import torch while it has cleared the environment
def autoload() -> None:
    if os.environ.get(SIMULATION_VARIABLE, "cpu") not in ("", "cpu"):
        simulation = active_simulation()
        if simulation.needs_shim:
            load_stubs(shim_path())
        install(simulation)
    elif os.environ.get(SIMULATION_VARIABLE):
        in_child.with_device(lambda flag: None)


def install(simulation: Simulation) -> None:
    """There is no way to undo it."""
    from pytest_hwmatrix._simulate.device import inductor, libraries, substitutes

    if simulation.backend in _installed:  # importing torch may just have done it
        return
    if simulation.needs_shim:
        from pytest_hwmatrix._simulate.device.built_in.install import register
    else:
        from pytest_hwmatrix._simulate.device.extension.install import register
    key, kept = register(simulation)
    _installed[simulation.backend] = [*kept, *substitutes.register(key)]
    substitutes.patch_storages(simulation.device_type)
    libraries.steer_to(simulation)
    inductor.keep_from_device(simulation)
