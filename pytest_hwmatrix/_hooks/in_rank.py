"""One test as a rank runs it: its phases are passed on instead of logged, and it leaves no state behind."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.phases import phase_of
from pytest_hwmatrix._ranks import leftovers
from pytest_hwmatrix._ranks.results import Phase


class TestInRank:
    def __init__(self, send: Callable[[Phase], None]) -> None:
        self._send = send
        self._item: pytest.Item | None = None
        self._snapshot: leftovers.Snapshot | None = None
        self._failed_subtests: list[pytest.TestReport] = []
        self._in_call = False

    def run(self, item: pytest.Item, keep: pytest.Item | pytest.Collector | None) -> list[pytest.TestReport]:
        self._item, self._snapshot, self._failed_subtests = item, None, []
        try:
            return compat.run_phases(item, keep)
        finally:
            self._item = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            self._guard_state()
        elif self._snapshot is not None:  # a wider fixture that `getfixturevalue` reached late
            with self._snapshot.keeping_variables():
                return (yield)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        self._guard_state()
        self._in_call = True
        try:
            return (yield)
        finally:
            self._in_call = False

    def _guard_state(self) -> None:
        """From the test's first own fixture on, so that what wider fixtures have set stays."""
        if self._item is not None and self._snapshot is None:
            self._snapshot = leftovers.Snapshot()
            self._item.addfinalizer(self._snapshot.restore)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests are logged in a rank."""
        if self._item is not None and report.failed:
            self._failed_subtests.append(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item is self._item and not self._in_call:  # subtests make their reports during the call
            subtests, self._failed_subtests = self._failed_subtests, []
            self._send(phase_of(report, item, subtests))
        return report
