"""A simulated machine, and how it reaches other processes."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BUILT_IN, SIMULATION_VARIABLE
from pytest_hwmatrix._model.codec import decode
from pytest_hwmatrix._model.inventory import Device, Inventory
from pytest_hwmatrix._model.variables import FOLDER_VARIABLE, SHIM_VARIABLE

LOADER = "pytest_hwmatrix._simulate.autoload:autoload"
#: In the folder that `FOLDER_VARIABLE` names.
MACHINE_FILE = "machine.json"


class Simulation(NamedTuple):
    backend: str
    machine: Inventory

    @property
    def device_type(self) -> str:
        return self.machine.backend(self.backend).device_string

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.machine.backend(self.backend).devices

    @property
    def needs_shim(self) -> bool:
        return self.backend in BUILT_IN and self.backend != "cpu"


def active_simulation() -> Simulation:
    """Where `SIMULATION_VARIABLE` is set."""
    machine = json.loads(Path(os.environ[FOLDER_VARIABLE], MACHINE_FILE).read_bytes())
    return Simulation(os.environ[SIMULATION_VARIABLE], decode(Inventory, machine))


def shim_path() -> Path:
    return Path(os.environ[SHIM_VARIABLE])
