"""One test as a rank runs it: its phases are passed on instead of logged, and it leaves no state behind."""

from collections.abc import Callable, Generator
from os import getpid  # bound now, since a test may mock it
from typing import Any

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.phases import phase_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._process.worker import leave
from pytest_hwmatrix._ranks import exceptions, leftovers
from pytest_hwmatrix._ranks.results import Phase


class TestInRank:
    def __init__(self, send: Callable[[Phase], None]) -> None:
        self._send = send
        self._item: pytest.Item | None = None
        self._snapshot: leftovers.Snapshot | None = None
        self._subtests: list[pytest.TestReport] = []
        self._exception: list[Json] = []
        self._pid = getpid()
        #: False once a test has left state behind that can't be put back.
        self.is_clean = True
        self._in_call = False

    def run(self, item: pytest.Item, keep: pytest.Item | pytest.Collector | None) -> list[pytest.TestReport]:
        self._item, self._snapshot, self._subtests = item, None, []
        try:
            return compat.run_phases(item, keep)
        finally:
            self._item = None
            self.is_clean = self.is_clean and (self._snapshot is None or self._snapshot.is_restorable)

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
        if self._item is not None:
            self._subtests.append(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if item is self._item and getpid() != self._pid:
            leave(_exit_status(call))  # a fork that the test has made must not speak for the rank
        report = yield
        if item is not self._item:
            return report
        if report.failed and call.excinfo is not None:
            self._exception = exceptions.describe(call.excinfo.value)
        if not self._in_call:  # subtests make their reports during the call
            phase = phase_of(report, item, self._subtests)
            phase.exception, self._exception, self._subtests = self._exception, [], []
            self._send(phase)
        return report


def _exit_status(call: pytest.CallInfo[None]) -> int:
    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 0 if error is None else 1
