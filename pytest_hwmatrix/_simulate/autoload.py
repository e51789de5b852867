"""The `torch.backends` entry point of the simulated device."""

import os

from pytest_hwmatrix._model.backends import SIMULATION_VARIABLE
from pytest_hwmatrix._model.simulation import parse_simulation


def autoload() -> None:
    if os.environ.get(SIMULATION_VARIABLE):
        from pytest_hwmatrix._simulate.device.install import install

        install(parse_simulation(os.environ[SIMULATION_VARIABLE]))
