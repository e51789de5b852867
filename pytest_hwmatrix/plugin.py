"""The pytest entry point. Every pytest run in the environment loads it, so it only wires things up."""

from collections.abc import Generator

import pytest

from pytest_hwmatrix._hooks import options
from pytest_hwmatrix._hooks.fixtures import (
    hw_accelerate,
    hw_assert_close,
    hw_device,
    hw_devices,
    hw_dtype,
    hw_expected,
    hw_inventory,
    hw_rank,
)
from pytest_hwmatrix._hooks.gate import Gate
from pytest_hwmatrix._vocabulary import MARKERS

__all__ = [
    "hw_accelerate",
    "hw_assert_close",
    "hw_device",
    "hw_devices",
    "hw_dtype",
    "hw_expected",
    "hw_inventory",
    "hw_rank",
]


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_options(parser)


# A wrapper, to come before conftest files and other plugins that import torch.
@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    options.start_simulation_early(early_config)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    for form, meaning in MARKERS.values():
        config.addinivalue_line("markers", f"{form}: {meaning} (pytest-hwmatrix)")
    settings = options.read_settings(config, config.option)
    options.start_simulation(config, settings)  # if a conftest file loaded the plugin
    config.pluginmanager.register(Gate(config, settings), "hwmatrix-gate")
