"""Under `--hw-simulate`: a test that a limit of the simulation ends is skipped, and so is one that passes after one."""

import functools
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_hwmatrix._model.details import details_of
from pytest_hwmatrix._model.words import listed
from pytest_hwmatrix._simulate.limits import devices, limit_behind, reason_for, take_bypassed, take_raised
from pytest_hwmatrix._state import is_refusal, skip

__tracebackhide__ = True
_LOST = "CUDA error: device-side assert triggered. {}. On a card, every later call of this process would fail too."


class SimulationLimits:
    def __init__(self) -> None:
        #: Of the running test: all that it has met, and those that no report of a call has answered for yet.
        self._met: dict[str, None] = {}
        self._caught: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_begins(self, item: pytest.Item) -> Generator[None]:
        # What was met on import, or by an earlier test's fixture, is not this test's.
        take_raised()
        take_bypassed()
        self._met, self._caught = {}, []
        for device in devices:
            device.watch_streams(_names_streams(item.path))
        return (yield)

    # Innermost, so that the watch on a test's devices finds them working.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        yield from _settling()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        yield from _settling()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        yield from _settling()

    # Innermost of the wrappers that judge a report, so that they all see a skip.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        ending = limit_behind(error) if report.failed and not (error and is_refusal(error)) else None
        self._caught += [*take_raised(), *filter(None, [ending])]
        self._met |= dict.fromkeys([*self._caught, *take_bypassed()])
        if ending is not None or (report.passed and call.when == "call" and self._caught):
            skip(report, item, reason_for(ending or self._caught[0]))
        elif report.failed and self._caught:
            note = f"Before this failure, the test caught a limit of the simulation: it lacks {listed(self._met)}."
            report.sections.append(("hwmatrix", note))
        if call.when == "call":
            self._caught = []
        if self._met:
            _note(report, list(self._met))
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        excinfo = getattr(getattr(report, "call", None), "excinfo", None)
        if report.failed and excinfo and (needed := limit_behind(excinfo.value)):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: {reason_for(needed)}")
            _note(report, [needed])
        return report


def _note(report: pytest.TestReport | pytest.CollectReport, limits: list[str]) -> None:
    details_of(report).limits = limits
    if report.skipped:
        details_of(report).category = "insufficient"


@functools.cache
def _names_streams(path: Path) -> bool:
    """Such a file's lines are noted from the start, so that a race can name both."""
    return path.is_file() and b"Stream(" in path.read_bytes()


def _settling() -> Generator[None]:
    """A device-side assert fails the test that caused it, even if that never waits. The next gets a new context."""
    try:
        yield
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        if (cause := _settle()) and cause not in str(error):
            raise RuntimeError(_LOST.format(cause)) from error
        raise
    if cause := _settle():
        raise RuntimeError(_LOST.format(cause))


def _settle() -> str | None:
    return next((device.settle() for device in devices), None)
