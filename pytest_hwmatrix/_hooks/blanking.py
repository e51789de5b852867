"""Blanks each reason in the process that ran the test, since no other knows what that test has set."""

from collections.abc import Generator

import pytest

from pytest_hwmatrix._model.secret_watch import SecretWatch
from pytest_hwmatrix._report.recorder import BLANKED_REASON, reason_of

#: A report keeps far less of a reason.
_LONGEST_REASON = 10_000


class Blanking:
    """A plugin for every process of a run that writes a report. It leaves alone what pytest itself shows."""

    def __init__(self, watch: SecretWatch) -> None:
        self._watch = watch

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with self._watch.during_test():
            return (yield)

    # These come first, before the report is recorded or an xdist worker sends it.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._blank(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._blank(report)

    def _blank(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        reason = reason_of(report)
        if reason:
            vars(report)[BLANKED_REASON] = self._watch.conceal(reason[:_LONGEST_REASON])
