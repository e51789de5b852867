"""One test as a rank runs it: its phases are passed on instead of logged, and it leaves no state behind."""

import warnings
from collections.abc import Callable, Generator
from os import getpid  # bound now, since a test may mock it
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._process.worker import leave
from pytest_hwmatrix._ranks.event_log import EventWriter
from pytest_hwmatrix._ranks.exceptions import describe_exception
from pytest_hwmatrix._ranks.protocol import PhaseEnded, Synchronizing
from pytest_hwmatrix._ranks.rank.phases import phase_of
from pytest_hwmatrix._ranks.rank.snapshot import Snapshot
from pytest_hwmatrix._ranks.results import NON_PASSES, Phase, RaisedError, has_lost_a_peer

# These frames lie around every test, and say nothing about its failure.
__tracebackhide__ = True


class TestInRank:
    """A plugin for the length of one test. Being the last to be registered, it sees each report as it finally is."""

    def __init__(
        self,
        item: pytest.Item,
        keep: pytest.Item | pytest.Collector | None,
        events: EventWriter,
        report_phase: Callable[[Phase], None],
    ) -> None:
        """After the test, only the fixtures of `keep` and its parents remain."""
        self._item = item
        self._keep = keep
        self._events = events
        self._report_phase = report_phase
        self._pid = getpid()
        self._snapshot: Snapshot | None = None
        self._is_in_call = False
        #: What has happened in the current phase, which may have several reports.
        self._subtests: list[pytest.TestReport] = []
        self._exception: list[RaisedError] = []
        self._has_lost_a_peer = False

    def run(self) -> bool:
        """Run the test's phases. Return False if it has left state that can't be put back."""
        plugins = self._item.config.pluginmanager
        plugins.register(self)
        # Our group is bound to no device, so that is nothing the test could fix. pytest resets the filters.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
        try:
            _compat.run_phases(self._item, self._keep)
        finally:
            plugins.unregister(self)
        is_restored = self._snapshot is None or self._snapshot.is_restorable
        self._snapshot = None  # pytest remembers every plugin that it has seen
        return is_restored

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            self._guard_state()
        elif self._snapshot is not None:  # a wider fixture that `getfixturevalue` reached late
            with self._snapshot.keeping_variables():
                return (yield)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        self._guard_state()
        self._is_in_call = True
        try:
            return (yield)
        finally:
            self._is_in_call = False

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_call")
    def pytest_runtest_call_ends(self) -> Generator[None]:
        """Say that the rank is about to wait for its device. This is innermost, so it comes before that wait."""
        try:
            yield
        except pytest.skip.Exception:
            self._events.write(Synchronizing())
            raise
        self._events.write(Synchronizing())

    def _guard_state(self) -> None:
        """Take the snapshot, at the test's first own fixture or its call. So what wider fixtures have set stays."""
        if self._snapshot is None:
            self._snapshot = Snapshot()
            self._item.addfinalizer(self._snapshot.restore)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Keep a subtest's report. No other reports are logged in a rank."""
        self._subtests.append(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if getpid() != self._pid:
            leave(_exit_status(call))  # a fork that the test has made must not speak for the rank
        report = yield
        if call.excinfo is not None:
            self._has_lost_a_peer = has_lost_a_peer(call.excinfo.value)
            if report.failed:
                self._exception = describe_exception(call.excinfo.value)
        if not self._is_in_call:  # subtests make their reports during the call
            self._end_phase(report)
        return report

    def _end_phase(self, report: pytest.TestReport) -> None:
        """Send two events: `PhaseEnded` for the comparison of collectives, and `PhaseReported` with the result."""
        phase = phase_of(report, self._item, self._subtests)
        phase.exception = self._exception
        phase.lost_peer = self._has_lost_a_peer
        self._subtests = []
        self._exception = []
        self._has_lost_a_peer = False
        self._events.write(PhaseEnded(phase.when, passed=phase.outcome not in NON_PASSES))
        self._report_phase(phase)


def _exit_status(call: pytest.CallInfo[None]) -> int:
    """Return the status with which an interpreter would have ended after this phase."""
    error = call.excinfo.value if call.excinfo else None
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 0 if error is None else 1
