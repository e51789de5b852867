"""The `torch.backends` entry point of the simulated device."""

from pytest_hwmatrix._model.simulation import active_simulation, shim_path
from pytest_hwmatrix._simulate.real_drivers import load_stubs


def autoload() -> None:
    simulation = active_simulation()
    if simulation is not None and simulation.backend != "cpu":
        from pytest_hwmatrix._simulate.device.install import install

        if simulation.needs_shim:
            load_stubs(shim_path())
        install(simulation)
