"""Makes a test's phases in this process say what its ranks have found. It is the same whoever started them."""

import builtins
import dataclasses
import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.errors import last_own_place
from pytest_hwmatrix._ranks import transport
from pytest_hwmatrix._ranks.combine import combine
from pytest_hwmatrix._ranks.results import Phase, RankResult, TeamResult, When, label_of

_OUTCOMES: dict[str, Any] = {"failed": pytest.fail, "skipped": pytest.skip, "xfailed": pytest.xfail}


class Replay:
    def __init__(self, item: pytest.Item, team: TeamResult, notice: str | None = None) -> None:
        """`notice` is for the run's summary."""
        self._item, self._unshown, self._notice = item, team.ranks, notice
        self._result = combine(team.ranks, str(item.path), team.timeout, team.disagreement)
        self._raised: BaseException | None = None

    def perform(self, when: When, details: Details) -> None:
        """Stands in for one of the item's own methods."""
        __tracebackhide__ = True
        phase = self._result.phases[when]
        if when != "setup" or phase.outcome != "passed":
            ranks, self._unshown = self._unshown, ()
            for rank in ranks:
                show_output(label_of(rank.rank, len(ranks)), rank.stdout, rank.stderr)
            _warn_again(self._item, ranks)
        for title, text in phase.sections:
            self._item.add_report_section(when, title, text)
        self._item.user_properties.extend((name, value) for name, value in phase.properties)
        details.add(Details(phase.details))
        if self._notice:
            details.notice = self._notice
        if phase.crashed:
            details.crashed = True
        elif phase.outcome == "strict-xpassed":
            details.unexpected_pass = True
        if phase.outcome == "failed" and not details.where:
            details.where = phase.where or last_own_place([(phase.path, phase.line)], self._item.config.rootpath)
        if phase.outcome == "failed" and phase.exception:
            self._raised = transport.rebuild_exception(phase.exception)
            raise self._raised
        if phase.outcome in _OUTCOMES:
            self._raised = _OUTCOMES[phase.outcome].Exception(phase.message, pytrace=False)
            raise self._raised

    def apply_to(self, report: pytest.TestReport, call: pytest.CallInfo[None]) -> None:
        """Unless something in this process has failed by itself."""
        error = call.excinfo and call.excinfo.value
        if error is not None and error is not self._raised and not isinstance(error, pytest.skip.Exception):
            return
        if self._item.config.getoption("usepdb", False):
            call.excinfo = None  # the ranks have had their prompts, and there is nothing to see here
        phase = self._result.phases[report.when]
        if (
            self._result.crashed
            and (report.when != "teardown" and phase.outcome == "failed")
            and (reason := _compat.expected_failure(self._item)) is not None
        ):
            phase = dataclasses.replace(phase, outcome="xfailed", message=reason)
        vars(report).pop("wasxfail", None)
        if phase.outcome in ("xfailed", "xpassed"):
            report.wasxfail = phase.message
        report.longrepr, report.duration = _longrepr(phase), phase.duration
        if phase.outcome in ("passed", "xpassed"):
            report.outcome = "passed"
        else:
            report.outcome = "skipped" if phase.outcome in ("skipped", "xfailed") else "failed"


def _longrepr(phase: Phase) -> Any:
    if phase.outcome in ("failed", "xfailed"):
        return _compat.failure_of(phase.text or phase.message, phase.path, phase.line, phase.message)
    if phase.outcome == "skipped":
        return phase.path, phase.line, f"Skipped: {phase.message}"
    return phase.message if phase.outcome == "strict-xpassed" else None


def _warn_again(item: pytest.Item, ranks: Sequence[RankResult]) -> None:
    """The ranks have applied the filters, so these go straight to the summary."""
    for found in {json.dumps(each): each for rank in ranks for each in rank.warnings}.values():
        category: Any = getattr(builtins, found["category"], None) or getattr(pytest, found["category"], None)
        text = found["message"] if category else f"{found['category']}: {found['message']}"
        category = category or UserWarning
        message = warnings.WarningMessage(category(text), category, found["path"], found["line"])
        arguments = {"warning_message": message, "nodeid": item.nodeid, "when": "runtest", "location": None}
        item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)


def show_output(label: str, stdout: str, stderr: str) -> None:
    """Through our own streams, so that capture and `-s` treat it like any test's output."""
    for stream, text in ((sys.stdout, stdout), (sys.stderr, stderr)):
        if text:
            encoding = stream.encoding or "utf-8"
            lines = "".join(f"{label}{line}\n" for line in text.splitlines())
            stream.write(lines.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
