"""Under `--hw-simulate`: what the simulation adds to a test's verdict.

A test that a limit ends is skipped, and so is one that passes after one. A device-side assert, or children whose
collectives disagree, fail it.
"""

import functools
from collections.abc import Generator
from pathlib import Path

import pytest

from pytest_hwmatrix._model.details import details_of
from pytest_hwmatrix._model.errors import last_own_place
from pytest_hwmatrix._model.words import listed
from pytest_hwmatrix._ranks.results import Disagreement
from pytest_hwmatrix._simulate.children.follower import Follower
from pytest_hwmatrix._simulate.limits import devices, limit_behind, reason_for, take_bypassed, take_raised
from pytest_hwmatrix._state import is_refusal, skip

__tracebackhide__ = True
_LOST = "CUDA error: device-side assert triggered. {}. On a card, every later call of this process would fail too."


class SimulatedRun:
    def __init__(self, config: pytest.Config) -> None:
        self.children = Follower()
        config.add_cleanup(self.children.close)
        #: Of the running test: all the limits that it has met, and those that no report of a call has answered for yet.
        self._met: dict[str, None] = {}
        self._caught: list[str] = []
        #: Of the phase that has just run: why the context was lost, and how its children disagreed.
        self._lost_by: str | None = None
        self._disagreement: Disagreement | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_begins(self, item: pytest.Item) -> Generator[None]:
        # What was met on import, or by an earlier test's fixture, is not this test's.
        self.children.begin_test()
        take_raised()
        take_bypassed()
        self._met, self._caught = {}, []
        for device in devices:
            device.watch_streams(_names_streams(item.path))
        return (yield)

    # Innermost, so that the watch on a test's devices finds them working.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None]:
        yield from self._settling()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        yield from self._settling()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        yield from self._settling()

    def _settling(self) -> Generator[None]:
        try:
            yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            self._settle(error)
            raise
        self._settle(None)

    def _settle(self, error: BaseException | None) -> None:
        """An assert fails the test that caused it, even if that never waits. The next gets a new context."""
        __tracebackhide__ = False  # or pytest would say that all frames are hidden
        cause = self._lost_by = next((device.settle() for device in devices), None)
        self._disagreement = self.children.read(has_failed=error is not None)
        if self._disagreement is not None:
            pytest.fail(f"Among the processes that it started, {self._disagreement.text}", pytrace=False)
        if cause and cause not in str(error):
            raise RuntimeError(_LOST.format(cause)) from error

    # Innermost of the wrappers that judge a report, so that they all see a skip.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        ending = None
        if report.failed and call.excinfo is not None and not is_refusal(call.excinfo.value):
            # A limit must not turn a fault that has been found into a skip.
            limit = None if self._disagreement or self._lost_by else limit_behind(call.excinfo.value)
            ending = limit or self._blame_children(report, call.excinfo, item.config.rootpath)
        if report.failed and self._lost_by and self._lost_by not in report.longreprtext:
            report.sections.append(("hwmatrix", _LOST.format(self._lost_by)))
        self._caught += [*take_raised(), *self.children.limits, *filter(None, [ending])]
        self.children.limits = []
        self._met |= dict.fromkeys([*self._caught, *take_bypassed()])
        if ending is not None or (report.passed and call.when == "call" and self._caught):
            skip(report, item, reason_for(ending or self._caught[0]))
        elif report.failed and self._caught:
            lacking = listed(dict.fromkeys(self._caught))
            note = f"Before this failure, the test caught a limit of the simulation: it lacks {lacking}."
            report.sections.append(("hwmatrix", note))
        if call.when == "call":
            self._caught = []
        elif call.when == "teardown":
            self.children.end_test()
        if self._met:
            _note(report, list(self._met))
        return report

    def _blame_children(
        self, report: pytest.TestReport, caught: pytest.ExceptionInfo[BaseException], root: Path
    ) -> str | None:
        """Gives a failure the place and the reason that it had in a child. Returns the limit, if that was one."""
        details = details_of(report)
        # A `TestCase` keeps its failure from the hooks, and is reported with that and not with ours.
        if (found := self._disagreement or self.children.read(has_failed=True)) is not None:
            if found.text not in str(caught.value):
                report.sections.append(("hwmatrix: among the processes that it started", found.text))
            from pytest_hwmatrix._simulate.children.deaths import place_in_script

            details.where = last_own_place([(found.path, found.line)], root) or place_in_script(found.path, found.line)
            details.cause = found.message
            return None
        deaths = self.children.deaths_behind(caught.value, lambda: _statement_of(caught))
        failures = [death for death in deaths if death.limit is None]
        if not failures:
            return deaths[0].limit if deaths else None
        details.where, details.cause = failures[0].place(root), failures[0].error
        report.sections.append(("hwmatrix: a process that it started died of this", failures[0].text))
        return None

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


def _statement_of(caught: pytest.ExceptionInfo[BaseException]) -> str:
    last = caught.traceback[-1]
    return "" if last.frame.code.fullsource is None else str(last.statement)


@functools.cache
def _names_streams(path: Path) -> bool:
    """Such a file's lines are noted from the start, so that a race can name both."""
    return path.is_file() and b"Stream(" in path.read_bytes()
