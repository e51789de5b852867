"""Rebuilds a wider fixture when the device or dtype that it was built for changes, and never otherwise."""

import functools
from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.errors import IncompatibleError
from pytest_hwmatrix._model.words import listed
from pytest_hwmatrix._state import Context, abort_test


class Rebuilding:
    """The plugin that notes what each wider fixture reads of a test's case, such as its device."""

    def __init__(self, context: Context) -> None:
        self._context = context
        #: For each wider fixture that is being set up, what it has read of the test's case.
        self._readings: list[dict[str, object]] = []
        #: The readings of the wider fixtures that are set up now.
        self._live: dict[pytest.FixtureDef[Any], dict[str, object]] = {}
        #: What each fixture's value depends on, itself or through others.
        self._attributes: dict[str, set[str]] = {}

    def note(self, attribute: str) -> None:
        """Note that the fixtures which are being set up read this attribute of the case.

        This also covers those that call `current_device()`, of which pytest knows nothing.
        """
        for readings in self._readings:
            readings[attribute] = self._value(attribute)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Tell pytest to rebuild a wider fixture once something that it reads now has changed."""
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        if "request" in fixturedef.argnames:
            # pytest does not tie a fixture to those that it looks up by name.
            vars(request)["getfixturevalue"] = functools.partial(self._look_up, request.getfixturevalue)
        self._readings.append({})
        try:
            return (yield)
        finally:
            readings = self._readings.pop()
            inherited = (self._attributes.get(name, ()) for name in fixturedef.argnames)
            self._attributes[fixturedef.argname] = set(readings).union(*inherited)
            if readings:
                self._live[fixturedef] = readings
                _compat.rebuild_when(fixturedef, functools.partial(self._is_stale, readings))

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[Any]) -> None:
        self._live.pop(fixturedef, None)

    def check(self, item: pytest.Item) -> None:
        """Abort a test that has been given a stale fixture.

        Rebuilding rests on how pytest compares cache keys. If that changed, every case would get the first device.
        """
        for fixture, readings in self._live.items():
            if self._is_stale(readings) and fixture in _compat.fixtures_in_use(item):
                built_for = listed(map(repr, readings.values()))
                error = IncompatibleError("a fixture to be rebuilt when its cache key differs", "pytest")
                abort_test(f"{fixture.argname} was built for {built_for}, which is another case's. {error}")

    def _look_up(self, getfixturevalue: Callable[[str], object], argname: str) -> object:
        """Get a fixture by name, and have the asking fixture depend on all that this one does."""
        __tracebackhide__ = True
        value = getfixturevalue(argname)
        for attribute in self._attributes.get(argname, ()):
            self.note(attribute)
        return value

    def _is_stale(self, readings: dict[str, object]) -> bool:
        return any(self._value(attribute) != value for attribute, value in readings.items())

    def _value(self, attribute: str) -> object:
        case = self._context.running_case
        return getattr(case, attribute) if case and case.devices else None
