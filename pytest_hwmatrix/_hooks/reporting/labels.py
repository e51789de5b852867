"""Labels pytest's reports with a test's backend and the category of its skip, for our reports and for JUnit."""

from collections.abc import Generator

import pytest

from pytest_hwmatrix._hooks.state import CASE, SMOKE_RUN, Case, Context
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._report.recorder import category_of, skip_reason


def label(report: pytest.TestReport, item: pytest.Item, case: Case | None, details: Json, context: Context) -> None:
    if case is not None:
        details.update(backend=case.verdict.backend, placed=case.mistake is None)
        if _is_skip(report):
            is_ours = skip_reason(report.longrepr) == case.verdict.reason
            details["category"] = case.verdict.category if is_ours else category_of(report.longrepr)
        if SMOKE_RUN in item.stash:
            details["smoke"] = item.stash[SMOKE_RUN]
        if not context.in_rank:
            _add_property(report, item, "hw_backend", case.verdict.backend)
            _add_property(report, item, "hw_skip_category", details.get("category"))
    if details:
        report.hwmatrix = details  # type: ignore[attr-defined]


class PlainSkips:
    """A run that writes a report covers the tests that have no case, too."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _is_skip(report) and CASE not in item.stash:
            _add_property(report, item, "hw_skip_category", category_of(report.longrepr))
        return report


def _is_skip(report: pytest.TestReport) -> bool:
    return report.outcome == "skipped" and not hasattr(report, "wasxfail")


def _add_property(report: pytest.TestReport, item: pytest.Item, name: str, value: str | None) -> None:
    if value is not None and (name, value) not in item.user_properties:
        item.user_properties.append((name, value))
        report.user_properties.append((name, value))
