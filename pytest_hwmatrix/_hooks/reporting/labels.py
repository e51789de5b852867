"""Labels pytest's reports with a test's backend, its skip's category and its failure's place, for us and for JUnit."""

import traceback
from collections.abc import Generator

import pytest

from pytest_hwmatrix._hooks.state import CASE, SMOKE_RUN, Case, Context
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.places import last_own_place
from pytest_hwmatrix._report.recorder import category_of, skip_reason


def label(report: pytest.TestReport, item: pytest.Item, case: Case | None, details: Json, context: Context) -> None:
    if case is not None and case.origin != "plain":
        if report.outcome == "skipped" and not hasattr(report, "wasxfail"):
            is_ours = skip_reason(report.longrepr) == case.verdict.reason
            details["category"] = case.verdict.category if is_ours else category_of(report.longrepr)
            if not context.in_rank:
                _add_property(report, item, "hw_skip_category", details["category"])
        if "backend" not in details:
            details.update(backend=case.verdict.backend, placed=case.mistake is None)
            if case.origin == "default":
                details["by_default"] = True
            if not context.in_rank:
                _add_property(report, item, "hw_backend", case.verdict.backend)
        if case.is_smoke and SMOKE_RUN in item.stash:
            details["smoke"] = item.stash[SMOKE_RUN]
    if details:
        report.hwmatrix = details  # type: ignore[attr-defined]


def add_details(report: pytest.TestReport, **details: object) -> None:
    vars(report)["hwmatrix"] = getattr(report, "hwmatrix", {}) | details


def place_of(error: BaseException, config: pytest.Config) -> str | None:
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
        if call.excinfo is None or CASE in item.stash:
            return report
        if report.skipped and not hasattr(report, "wasxfail"):
            _add_property(report, item, "hw_skip_category", category_of(report.longrepr))
        elif report.failed:
            add_details(report, where=place_of(call.excinfo.value, item.config))
        return report


def _add_property(report: pytest.TestReport, item: pytest.Item, name: str, value: str | None) -> None:
    if value is not None and (name, value) not in item.user_properties:
        item.user_properties.append((name, value))
        report.user_properties.append((name, value))
