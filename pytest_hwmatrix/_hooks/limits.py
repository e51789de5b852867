"""Under `--hw-simulate`: a test that meets a limit of the simulation is skipped. It neither fails nor passes."""

from collections.abc import Generator

import pytest

from pytest_hwmatrix._hooks.state import is_refusal
from pytest_hwmatrix._simulate.limits import limit_behind, take_raised


class SimulationLimits:
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        __tracebackhide__ = True
        take_raised()  # what was caught on import, or by an earlier test's fixture, is not this test's
        return (yield)

    # Innermost of the wrappers that judge a report, so that they all see a skip.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo and call.excinfo.value
        is_decided = report.failed or call.when == "call"
        reason = limit_behind(error) or (take_raised() if is_decided else None)
        if reason is not None and not report.skipped and not (error and is_refusal(error)):
            report.outcome, report.longrepr = (
                "skipped",
                (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {reason}"),
            )
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        excinfo = getattr(getattr(report, "call", None), "excinfo", None)
        if report.failed and excinfo and (reason := limit_behind(excinfo.value)):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: {reason}")
        return report
