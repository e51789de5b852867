"""pytest's items and reports as plain data, which can pass between a rank and its parent."""

from time import time  # bound now, since the test's mocks are in force while it is reported

import pytest

from pytest_hwmatrix._ranks.results import Phase
from pytest_hwmatrix._report.recorder import (
    MEASUREMENTS,
    ONLY_SKIPS,
    crash_message,
    only_skips,
    skip_reason,
)

_OWN_GROUP = "The ranks have a group already. For code that makes its own, pass init_group=False to hw_distributed."


def names_in_file(item: pytest.Item) -> list[str]:
    """How a rank finds the parent's test. Node ids won't do, as they depend on the arguments and on xdist."""
    return [node.name for node in item.listchain() if node.path == item.path and not isinstance(node, pytest.File)]


def phase_of(report: pytest.TestReport, item: pytest.Item, subtests: list[pytest.TestReport]) -> Phase:
    failed_subtests = [subtest for subtest in subtests if subtest.failed]
    details = getattr(report, "hwmatrix", {})
    suffix = f" {report.when}"
    phase = Phase(
        when=report.when,
        duration=report.duration,
        at=time(),
        # A report repeats the sections of the earlier phases.
        sections=[
            (title.removeprefix("Captured ").removesuffix(suffix), text)
            for title, text in report.sections
            if text and (title.endswith(suffix) or not title.startswith("Captured "))
        ],
        properties=[_plain(pair) for pair in report.user_properties] if report.when == "teardown" else [],
        details={key: details[key] for key in MEASUREMENTS if key in details},
    )
    phase.where = details.get("where")
    if reason := only_skips(subtests):
        phase.details[ONLY_SKIPS] = reason
    if failed_subtests and not report.failed:
        _describe_failure(phase, failed_subtests[0], item)
        phase.text = "\n\n".join(f"{subtest.head_line}\n{subtest.longreprtext}" for subtest in failed_subtests)
    elif hasattr(report, "wasxfail"):
        has_failed = report.skipped or any(each.skipped and hasattr(each, "wasxfail") for each in subtests)
        _describe_failure(phase, report, item)
        phase.outcome, phase.message = "xfailed" if has_failed else "xpassed", report.wasxfail
    elif report.skipped:
        phase.outcome, phase.message = "skipped", skip_reason(report.longrepr)
        phase.path, phase.line = report.longrepr[:2] if isinstance(report.longrepr, tuple) else ("", 0)
    elif report.failed and report.when == "call" and details.get("unexpected_pass"):
        phase.outcome, phase.message = "strict-xpassed", report.longreprtext
    elif report.failed:
        _describe_failure(phase, report, item)
    return phase


def _plain(pair: tuple[str, object]) -> tuple[str, object]:
    name, value = pair
    return str(name), value if isinstance(value, str | int | float | None) else str(value)


def _describe_failure(phase: Phase, report: pytest.TestReport, item: pytest.Item) -> None:
    phase.outcome, phase.text = "failed", report.longreprtext
    phase.message = getattr(report, "hwmatrix_reason", None) or crash_message(report.longrepr)
    if "initialize the default process group twice" in phase.message:
        phase.message, phase.text = f"{phase.message} {_OWN_GROUP}", f"{phase.text}\n\n{_OWN_GROUP}"
    # The test's own line says more than a line inside the library that raised.
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", ())
    places = [place for entry in entries if (place := getattr(entry, "reprfileloc", None))]
    own = [place for place in places if place.path.endswith(item.path.name)]
    if place := own[-1] if own else getattr(report.longrepr, "reprcrash", None):
        phase.path, phase.line = str(item.path) if own else place.path, place.lineno
