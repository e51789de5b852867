"""Judges the report of each phase of a test. Every step that may change or label a report is called from here."""

from collections.abc import Generator
from typing import TYPE_CHECKING

import pytest

from pytest_hwmatrix._hooks.also_used import AlsoUsed
from pytest_hwmatrix._hooks.labels import label_plain_test
from pytest_hwmatrix._hooks.lifecycle import Lifecycle
from pytest_hwmatrix._state import CASE

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.known_failures import KnownFailures
    from pytest_hwmatrix._simulate.hooks import SimulatedRun

ReportWrapper = Generator[None, pytest.TestReport, pytest.TestReport]


class SimulatedOutcome:
    """The plugin that gives a simulated test the outcome from which all judging starts."""

    def __init__(self, simulation: "SimulatedRun") -> None:
        self._simulation = simulation

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> ReportWrapper:
        """Apply the simulation's log to a report.

        This wrapper is the innermost. pytest's xfail marks and other plugins then see a limit as a skip, and a
        finding as a failure, as if the test itself had raised them.
        """
        report = yield
        self._simulation.apply_log(report, item, call)
        return report


class Judge:
    """The plugin that judges reports. A step whose part is None does not apply to this run."""

    def __init__(self, also_used: AlsoUsed | None, *, writes_a_report: bool) -> None:
        self._also_used = also_used
        self._writes_a_report = writes_a_report
        #: These parts are started only when a run turns out to need them.
        self.lifecycle: Lifecycle | None = None
        self.known_failures: KnownFailures | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> ReportWrapper:
        """Judge a report, once pytest's xfail marks and other plugins have had their say.

        This wrapper is the outermost, so that nothing judges an aborted test or the ranks' outcome a second time.
        pytest then hands the report to `Reporter.pytest_runtest_logreport`.
        """
        report = yield

        # 1. What the test has used is noted first, since step 3 gathers all details.
        if self._also_used is not None:
            self._also_used.note_on(report, item)

        # 2. An aborted test fails, and a test that ran elsewhere has the outcome of its ranks.
        if self.lifecycle is not None:
            self.lifecycle.decide_outcome(report, item, call)

        # 3. The report is labelled with its backend, its skip's category or its failure's place.
        if self._writes_a_report and CASE not in item.stash:
            label_plain_test(report, item, call)
        if self.lifecycle is not None:
            self.lifecycle.label(report, item, call)

        # 4. A test that is listed as a known failure must have failed, wherever it ran.
        if self.known_failures is not None:
            self.known_failures.enforce(report, item)

        if self.lifecycle is not None and call.when == "teardown":
            self.lifecycle.end_attempt(item)
        return report
