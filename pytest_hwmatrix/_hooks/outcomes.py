"""Turns verdicts into skips and errors, and labels each report with its backend."""

import gc
import inspect
import sys
import traceback
from collections.abc import Generator
from typing import NoReturn

import pytest

from pytest_hwmatrix._hooks.cases import CASE, Case
from pytest_hwmatrix._hooks.gate import Gate
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._report.recorder import skip_reason

#: Plain data for the test's reports, as their attribute `hwmatrix`. It crosses to the xdist controller.
DETAILS = pytest.StashKey[Json]()
_REFUSED = pytest.StashKey[bool]()
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LAST_EXCEPTION = ("last_type", "last_value", "last_traceback", "last_exc")


def apply_marks(item: pytest.Item, case: Case, on_broken: str) -> None:
    """As marks, so that pytest attributes the skip to the test's own file."""
    verdict = case.verdict
    if verdict.reason is not None and not verdict.is_error(on_broken):
        item.add_marker(pytest.mark.skip(reason=verdict.reason))
    for backends, arguments in case.marked.xfails:
        if case.devices and case.backend in backends:
            item.add_marker(pytest.mark.xfail(**arguments))


def refuse(item: pytest.Item, reason: str) -> NoReturn:
    """An error that no xfail mark can excuse, since the test did not run."""
    item.stash[_REFUSED] = True
    pytest.fail(reason, pytrace=False)


def details_of(item: pytest.Item) -> Json:
    return item.stash.setdefault(DETAILS, {})


class Outcomes:
    def __init__(self, gate: Gate) -> None:
        self._in_rank = gate.rank_job is not None
        self._reports_all = bool(gate.settings.report)
        self._simulated = gate.settings.simulate is not None
        self._failure: BaseException | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_afresh(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if DETAILS in item.stash:  # of an earlier try
            del item.stash[DETAILS]
        return (yield)

    # Before pytest's own skips, so that a mistake shows on every machine.
    @pytest.hookimpl(tryfirst=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_mistake(self, item: pytest.Item) -> None:
        case = item.stash.get(CASE, None)
        if case is not None and case.mistake is not None:
            refuse(item, case.mistake)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        case = item.stash.get(CASE, None)
        if case is not None and case.verdict.category == "broken":
            refuse(
                item, f"{case.verdict.reason}\nRun `hwmatrix doctor`, or pass --hw-on-broken=skip to skip such tests."
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = item.stash.get(CASE, None)
        if case is not None:
            details = details_of(item)
            if "backend" not in details:
                details.update(backend=case.backend, placed=case.mistake is None)
                self._add_property(item, report, "hw_backend", case.backend)
        if call.excinfo is not None:
            self._note_setback(item, case, report, call.excinfo.value)
        if DETAILS in item.stash:
            report.hwmatrix = item.stash[DETAILS]  # type: ignore[attr-defined]
        return report

    def _note_setback(
        self, item: pytest.Item, case: Case | None, report: pytest.TestReport, error: BaseException
    ) -> None:
        if item.stash.get(_REFUSED, False):
            del item.stash[_REFUSED]
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)
        if report.skipped and not hasattr(report, "wasxfail") and (case is not None or self._reports_all):
            ours = case is not None and skip_reason(report.longrepr) == case.verdict.reason
            details_of(item)["category"] = category = case.verdict.category if case and ours else "other"
            self._add_property(item, report, "hw_skip_category", category)
        elif case is not None and case.devices:
            self._failure = error
        if self._simulated and report.failed:
            from pytest_hwmatrix._model.simulation import LIMIT, TORCH_LIMITS

            if TORCH_LIMITS.search(f"{type(error).__name__}: {error}"):
                report.sections.append(("hwmatrix", f"torch can't do this on a device written in Python: {LIMIT}"))

    def _add_property(self, item: pytest.Item, report: pytest.TestReport, name: str, value: str | None) -> None:
        if value is not None and not self._in_rank and (name, value) not in item.user_properties:
            item.user_properties.append((name, value))
            report.user_properties.append((name, value))

    # First, so that memory is measured after it. By now the failure has been shown, also to --pdb.
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        if self._failure is not None:
            _forget(self._failure)
            self._failure = None
            if "torch" in sys.modules:
                gc.collect()


def _forget(error: BaseException) -> None:
    """Empties the frames of a failure and of all that is chained to it, so that their tensors are freed."""
    for name in _LAST_EXCEPTION:
        vars(sys).pop(name, None)
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        each = waiting.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            waiting += [each.__cause__, each.__context__]
            waiting += each.exceptions if type(each).__name__.endswith("ExceptionGroup") else ()  # type: ignore[attr-defined]
            for frame, _ in traceback.walk_tb(each.__traceback__):
                # Clearing a suspended generator would close it, and with it perhaps a fixture.
                if not frame.f_code.co_flags & _RESUMABLE:
                    try:
                        frame.clear()
                        frame.f_locals  # noqa: B018 - before Python 3.13, this refreshes a copy of the variables
                    except RuntimeError:
                        continue  # it is still running
