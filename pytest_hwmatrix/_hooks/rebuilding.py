"""Rebuilds a wider fixture when the device or dtype that it was built for changes, and never otherwise."""

import functools
from collections.abc import Generator
from typing import Any

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.cases import CASE
from pytest_hwmatrix._hooks.gate import Gate


class Rebuilding:
    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        #: For each wider fixture that is being set up, what it has read of the test's case.
        self._readings: list[dict[str, object]] = []

    def note(self, attribute: str) -> None:
        """Also covers fixtures that ask through `getfixturevalue` or `current_device()`, unknown to pytest."""
        for readings in self._readings:
            readings[attribute] = self._value(attribute)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        self._readings.append({})
        try:
            return (yield)
        finally:
            if readings := self._readings.pop():
                compat.rebuild_when(fixturedef, functools.partial(self._is_stale, readings))

    def _is_stale(self, readings: dict[str, object]) -> bool:
        for attribute in readings:
            self.note(attribute)
        return any(self._value(attribute) != value for attribute, value in readings.items())

    def _value(self, attribute: str) -> object:
        case = self._gate.item.stash.get(CASE, None) if self._gate.item else None
        return getattr(case, attribute) if case and case.devices else None
