"""Finds the accelerators, other than its own backend, on which a test has allocated memory.

A library may pick the GPU by itself, and a pass on `cpu` then says less than it seems to.
"""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from pytest_hwmatrix._hooks.lazy_torch import read_memory_if_started
from pytest_hwmatrix._model.details import MemoryReading, details_of
from pytest_hwmatrix._state import Context, case_of
from pytest_hwmatrix._vendors.lookup import vendor_of

if TYPE_CHECKING:
    from pytest_hwmatrix._simulate.hooks import SimulatedRun

# These frames lie around every test, and say nothing about its failure.
__tracebackhide__ = True


class AlsoUsed:
    """A plugin that compares the allocators' counters before and after each test. It never starts a device."""

    def __init__(self, context: Context, simulation: "SimulatedRun | None") -> None:
        self._context = context
        self._simulation = simulation
        self._accelerators = accelerators_of(context)
        #: Of the running test: its other accelerators, with the readings since which all that is allocated is its own.
        self._since: dict[str, MemoryReading] = {}
        self._used: set[str] = set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        case = case_of(item)
        own = case.backend if case else None
        is_reported = case is not None or self._context.settings.report
        self._since = {name: self._read(name) for name in self._accelerators if is_reported and name != own}
        self._used = set()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        """Leave out what a wider fixture allocates, since it merely happens to be built for this test."""
        if fixturedef.scope == "function":
            return (yield)
        self._note_use()
        try:
            return (yield)
        finally:
            self._since = {name: self._read(name) for name in self._since}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None]:
        try:
            return (yield)
        finally:
            self._note_use()
            if self._since and self._simulation is not None and self._simulation.have_children_used_a_device():
                self._used.update(self._since)  # a simulated machine has one accelerator

    def note_on(self, report: pytest.TestReport, item: pytest.Item) -> None:
        """Put the other accelerators that the test has used so far on its report."""
        case = case_of(item)  # a `TestCase` may have got its backend only while it ran
        own = case.backend if case else None
        others = self._used - {own}
        if others:
            details_of(report).also_used = sorted(others)

    def _note_use(self) -> None:
        self._used.update(name for name, earlier in self._since.items() if self._read(name).shows_use_since(earlier))

    def _read(self, backend: str) -> MemoryReading:
        return read_memory_if_started(backend, self._accelerators[backend])


def accelerators_of(context: Context) -> dict[str, list[int]]:
    """List the accelerators that this process can use, with their devices' indices."""
    return {
        name: sorted({vendor_of(name).own_index(device.index) for device in backend.devices})
        for name, backend in context.visible_inventory.backends.items()
        if name != "cpu" and backend.devices
    }
