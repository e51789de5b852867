"""Folds pytest's reports into one result per test. Results are plain dicts, in the report's JSON form."""

from typing import Any, Literal, get_args

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import one_line

#: Best first. A test has the worst outcome of its phases.
Outcome = Literal["deselected", "not-run", "skipped", "would-run", "passed", "xfailed", "xpassed", "error", "failed"]
OUTCOMES: tuple[str, ...] = get_args(Outcome)
SEVERITY = {outcome: position for position, outcome in enumerate(OUTCOMES)}
RAN = frozenset({"passed", "failed", "xfailed", "xpassed"})
SMOKE_PREFIX = "hwmatrix::smoke["
MEASUREMENTS = ("peak_memory_bytes", "leaked_bytes", "context_lost")
_REASON_LIMIT = 1000


def new_result(nodeid: str, test: str, backend: str | None) -> Json:
    return {
        "nodeid": nodeid,
        "test": test,
        "backend": backend,
        "outcome": "not-run",
        "category": None,
        "reason": None,
        "duration": 0.0,
    }


def is_smoke(result: Json) -> bool:
    return bool(result["nodeid"].startswith(SMOKE_PREFIX))


def skip_reason(longrepr: Any) -> str:
    return str(longrepr[2] if isinstance(longrepr, tuple | list) else longrepr).removeprefix("Skipped: ")


def crash_message(longrepr: Any) -> str:
    """The exception alone. A traceback may show variables, and a report must not."""
    if (crash := getattr(longrepr, "reprcrash", None)) is not None:
        return str(crash.message)
    lines = str(getattr(longrepr, "errorstring", None) or longrepr).strip().splitlines() or [""]
    raised = [line[1:].strip() for line in lines if line.startswith("E ")]
    return raised[-1] if raised else lines[0]


class Recorder:
    def __init__(self) -> None:
        self._results: dict[str, Json] = {}
        #: Tests between their setup and their teardown, by node id and xdist worker.
        self._attempts: dict[tuple[str, object], Json] = {}
        self.requirements: list[Json] = []
        self.has_manifest = False
        #: Why results may be missing.
        self.trouble: str | None = None
        self.smoke_runs: list[Json] = []
        self.notices: dict[str, None] = {}

    def take_manifest(self, manifest: Json) -> None:
        self.has_manifest, self.requirements = True, manifest["requirements"]
        for listed in manifest["results"]:
            known = self._results.setdefault(listed["nodeid"], listed)
            known.update({key: listed[key] for key in ("test", "requirements") if key in listed})
            known["backend"] = known["backend"] or listed["backend"]

    def take_collection(self, report: Any) -> None:
        """A module that was skipped whole, or could not be collected, stands for the tests in it."""
        if report.passed:
            return
        nodeid = report.nodeid or "."
        result = self._results[nodeid] = new_result(nodeid, nodeid, None) | {"collector": True}
        if report.skipped:
            result.update(outcome="skipped", category="other", reason=_short(skip_reason(report.longrepr)))
        else:
            result.update(outcome="error", reason=_short(crash_message(report.longrepr)))
            self.trouble = self.trouble or f"{nodeid} could not be collected"

    def take(self, report: Any) -> None:
        key = (report.nodeid, getattr(report, "node", None))
        if report.when == "setup" or key not in self._attempts:
            self._attempts[key] = new_result(report.nodeid, report.nodeid, None)
        attempt = self._attempts[key]
        if details := getattr(report, "hwmatrix", None):
            self._take_details(attempt, details, report.when)
        is_subtest = type(report).__name__.lower() == "subtestreport"
        if not is_subtest:
            attempt["duration"] += report.duration
        if report.outcome == "rerun":
            attempt["rerun"] = True
        elif report.failed or (not is_subtest and (report.when == "call" or not report.passed)):
            _fold(attempt, *_outcome_of(report, details or {}))
        if report.when not in ("setup", "call", "teardown"):
            self.trouble = self.trouble or f"an xdist worker crashed in {report.nodeid}"
        if report.when not in ("setup", "call"):
            self._close(self._attempts.pop(key))

    def finish(self) -> list[Json]:
        while self._attempts:
            self._close(self._attempts.popitem()[1])
        return list(self._results.values())

    def _take_details(self, attempt: Json, details: Json, when: str) -> None:
        attempt["backend"] = details.get("backend")
        if details.get("placed"):
            attempt["requirements"] = None  # it has some; only a manifest says which
        if when == "teardown":
            attempt.update({key: details[key] for key in MEASUREMENTS if key in details})
            self.smoke_runs += [details["smoke"]] if "smoke" in details else []
        if "notice" in details:
            self.notices[details["notice"]] = None

    def _close(self, attempt: Json) -> None:
        if attempt.pop("rerun", False):
            return
        attempt["duration"] = round(attempt["duration"], 6)
        known = self._results.setdefault(attempt["nodeid"], attempt)
        if known is not attempt and SEVERITY[attempt["outcome"]] >= SEVERITY[known["outcome"]]:
            kept = {key: known[key] for key in ("test", "backend", "requirements") if known.get(key) is not None}
            known.update(attempt, **kept)


def _outcome_of(report: Any, details: Json) -> tuple[str, str | None, str | None]:
    """(outcome, reason, category)"""
    expectation = getattr(report, "wasxfail", None)
    if report.failed:
        return "error" if report.when in ("setup", "teardown") else "failed", crash_message(report.longrepr), None
    if expectation is not None and report.when == "setup":  # its body never ran, so it must not count as run
        return "skipped", f"xfailed in setup: {expectation}".strip(), "other"
    if expectation is not None:
        return "xfailed" if report.skipped else "xpassed", expectation or None, None
    if report.skipped:
        return "skipped", skip_reason(report.longrepr), details.get("category") or "other"
    return "passed", None, None


def _fold(attempt: Json, outcome: str, reason: str | None, category: str | None) -> None:
    if SEVERITY[outcome] > SEVERITY[attempt["outcome"]]:
        attempt.update(outcome=outcome, reason=reason and _short(reason), category=category)


def _short(reason: str) -> str:
    return one_line(reason, _REASON_LIMIT)
