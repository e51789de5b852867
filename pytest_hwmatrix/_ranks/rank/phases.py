"""In a rank: turns pytest's report of a phase into the plain data that the owner gets."""

import traceback
from time import time  # bound now, since the test's mocks are in force while it is reported

import pytest

from pytest_hwmatrix._model.details import FROM_RANKS, Details, crash_message, details_of, only_skips, skip_reason
from pytest_hwmatrix._model.secret_watch import for_the_report
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._ranks.results import Phase, has_lost_a_peer

_OWN_GROUP = "The ranks have a group already. For code that makes its own, pass init_group=False to hw_distributed."


def failed_to_start(error: Exception, text: str | None = None) -> Phase:
    """Return the only phase of a rank that could not join its group, or find the test."""
    text = text or "".join(traceback.format_exception(error))
    return Phase(
        when="setup", outcome="failed", message=describe_error(error), text=text, lost_peer=has_lost_a_peer(error)
    )


def phase_of(report: pytest.TestReport, item: pytest.Item, subtests: list[pytest.TestReport]) -> Phase:
    """Return a phase's report as plain data, with the reports of its subtests folded in."""
    details = details_of(report)
    phase = Phase(
        when=report.when,
        duration=report.duration,
        ended_at=time(),
        where=details.where,
        sections=_own_sections(report),
        details=details.only(FROM_RANKS),
    )
    if report.when == "teardown":
        phase.properties = [(str(name), _plain(value)) for name, value in report.user_properties]
    reason_of_skips = only_skips(subtests)
    if reason_of_skips:
        Details(phase.details).only_skips = reason_of_skips
    failed_subtests = [subtest for subtest in subtests if subtest.failed]
    if failed_subtests and not report.failed:
        _describe_failure(phase, failed_subtests[0], item)
        phase.text = "\n\n".join(f"{subtest.head_line}\n{subtest.longreprtext}" for subtest in failed_subtests)
    elif hasattr(report, "wasxfail"):
        has_xfailed_subtest = any(subtest.skipped and hasattr(subtest, "wasxfail") for subtest in subtests)
        _describe_failure(phase, report, item)
        phase.outcome = "xfailed" if report.skipped or has_xfailed_subtest else "xpassed"
        phase.message = report.wasxfail
    elif report.skipped:
        phase.outcome = "skipped"
        phase.message = skip_reason(report.longrepr)
        if isinstance(report.longrepr, tuple):
            phase.path, phase.line, _ = report.longrepr
    elif report.failed and report.when == "call" and details.unexpected_pass:
        phase.outcome = "strict-xpassed"
        phase.message = report.longreprtext
    elif report.failed:
        _describe_failure(phase, report, item)
    phase.message = for_the_report(str(phase.message or ""))  # an xfail's reason may be anything
    return phase


def _own_sections(report: pytest.TestReport) -> list[tuple[str, str]]:
    """Return a report's sections, without the captured output of earlier phases, which it repeats."""
    suffix = f" {report.when}"
    sections = []
    for title, text in report.sections:
        is_of_earlier_phase = title.startswith("Captured ") and not title.endswith(suffix)
        if text and not is_of_earlier_phase:
            sections.append((title.removeprefix("Captured ").removesuffix(suffix), text))
    return sections


def _plain(value: object) -> object:
    return value if isinstance(value, str | int | float | None) else str(value)


def _describe_failure(phase: Phase, report: pytest.TestReport, item: pytest.Item) -> None:
    """Give a phase the message, the traceback and the place of a report's failure."""
    phase.outcome = "failed"
    phase.text = report.longreprtext
    phase.message = getattr(report, "hwmatrix_reason", None) or crash_message(report.longrepr)
    if "initialize the default process group twice" in phase.message:
        phase.message += f" {_OWN_GROUP}"
        phase.text += f"\n\n{_OWN_GROUP}"
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", ())
    places = [getattr(entry, "reprfileloc", None) for entry in entries]
    in_test_file = [place for place in places if place and place.path.endswith(item.path.name)]
    crash = getattr(report.longrepr, "reprcrash", None)
    # The test's own line says more than a line inside the library that raised.
    if in_test_file:
        phase.path = str(item.path)
        phase.line = in_test_file[-1].lineno
    elif crash:
        phase.path = crash.path
        phase.line = crash.lineno
