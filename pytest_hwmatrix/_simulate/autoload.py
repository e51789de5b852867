"""The `torch.backends` entry point of the simulated device."""

from pytest_hwmatrix._model.simulation import active_simulation


def autoload() -> None:
    simulation = active_simulation()
    if simulation is not None and simulation.backend != "cpu":
        from pytest_hwmatrix._simulate.device.install import install

        install(simulation)
