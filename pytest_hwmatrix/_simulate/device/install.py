"""Registers the simulated device with torch. There is no way to undo that."""

from typing import Any

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.device import collectives, libraries, storage, substitutes

#: By backend. torch's libraries unregister their kernels if they are collected.
_installed: dict[str, list[Any]] = {}


def install(simulation: Simulation) -> None:
    if simulation.backend in _installed:
        return
    if simulation.needs_shim:
        from pytest_hwmatrix._simulate.device.built_in.install import register
    else:
        from pytest_hwmatrix._simulate.device.extension.install import register
    key, kept = register(simulation)
    _installed[simulation.backend] = [*kept, *substitutes.register(key), *collectives.register(key)]
    storage.patch(simulation.device_type)
    libraries.steer_to(simulation)
