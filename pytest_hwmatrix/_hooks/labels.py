"""Labels pytest's reports with a test's backend, its skip's category and its failure's place, for us and for JUnit."""

import traceback
from collections.abc import Generator

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.details import Details, crash_message, details_of, skip_reason
from pytest_hwmatrix._model.errors import last_own_place
from pytest_hwmatrix._model.secret_watch import for_the_report
from pytest_hwmatrix._state import CASE, KNOWN, SMOKE_RUN, Case, Context


def label(report: pytest.TestReport, item: pytest.Item, case: Case | None, details: Details, context: Context) -> None:
    if "hwmatrix" in vars(report):
        details.add(details_of(report))
    if case is not None and case.origin != "plain":
        if report.outcome == "skipped" and not hasattr(report, "wasxfail"):
            is_ours = skip_reason(report.longrepr) == case.verdict.reason
            details.category = case.verdict.category if is_ours else skip_category(item, details)
            if not context.in_rank:
                _add_property(report, item, "hw_skip_category", details.category)
        if not details.has_case:
            details.has_case, details.has_needs, details.backend = True, case.mistake is None, case.verdict.backend
            if case.origin == "default":
                details.by_default = True
            if case.verdict.shares_devices:
                details.shared_device = True
            if not context.in_rank:
                _add_property(report, item, "hw_backend", case.verdict.backend)
        if case.is_smoke:
            details.smoke, details.smoke_run = True, item.stash.get(SMOKE_RUN, None)
    if vars(details):
        vars(report)["hwmatrix"] = vars(details)


def label_failure(report: pytest.TestReport, item: pytest.Item, error: BaseException | None, details: Details) -> None:
    in_child = details_of(report)
    cause = vars(in_child).pop("cause", None)
    details.where = details.where or in_child.where
    if error is not None and not details.where:
        details.where = _place_of(error, item.config)
    # This is how pytest fails a test that passes against a strict xfail.
    if error is None and isinstance(report.longrepr, str) and getattr(_compat.xfail_of(item), "strict", False):
        details.unexpected_pass = True
    # Blanked at once, since a rank passes it on without logging the report.
    vars(report)["hwmatrix_reason"] = for_the_report(cause or crash_message(report.longrepr))


def skip_category(item: pytest.Item, details: Details) -> str:
    """Of a skip that no verdict has made."""
    return "excluded" if item.stash.get(KNOWN, None) == "skip" else "insufficient" if details.limits else "other"


def _place_of(error: BaseException, config: pytest.Config) -> str | None:
    """Like pytest, this leaves out the helpers that hide their frames."""
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not any(names.get("__tracebackhide__") is True for names in (frame.f_locals, frame.f_globals))
    ]
    return last_own_place(frames, config.rootpath)


class PlainTests:
    """A run that writes a report covers the tests that have no case, too."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if CASE in item.stash or report.passed:
            return report
        details = details_of(report)
        if report.failed:
            label_failure(report, item, call.excinfo.value if call.excinfo else None, details)
        elif not hasattr(report, "wasxfail"):
            details.category = skip_category(item, details)
            _add_property(report, item, "hw_skip_category", details.category)
        return report


def _add_property(report: pytest.TestReport, item: pytest.Item, name: str, value: str | None) -> None:
    if value is not None and (name, value) not in item.user_properties:
        item.user_properties.append((name, value))
        report.user_properties.append((name, value))
