"""Folds pytest's reports into one result per test. Results are plain dicts, in the report's JSON form."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.scope import Scope
from pytest_hwmatrix._model.words import one_line

#: Best first. A test has the worst outcome of its phases.
Outcome = Literal["deselected", "not-run", "skipped", "would-run", "passed", "xfailed", "xpassed", "error", "failed"]
OUTCOMES: tuple[str, ...] = get_args(Outcome)
SEVERITY = {outcome: position for position, outcome in enumerate(OUTCOMES)}
RAN = frozenset({"passed", "failed", "xfailed", "xpassed"})
FAILURES = frozenset({"failed", "error"})
MEASUREMENTS = ("peak_memory_bytes", "leaked_bytes", "context_lost", "touched", "limits")
#: The detail by which a rank, whose subtests are not logged, says that all of them were skipped.
ONLY_SKIPS = "only_skips"
_KEPT = frozenset({*MEASUREMENTS, "known", "by_default", "refused"})
_KEPT_OF_FAILURES = ("crashed", "unexpected_pass")
_NOT_RUN = ("not-run", None, None)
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
        "touched": None,
        "known": None,
        "where": None,
    }


def counts_for(result: Json) -> str:
    """The backend for which a contract counts a test that has run."""
    stayed_on_cpu = result.get("by_default") and result["touched"] is False
    return "cpu" if stayed_on_cpu else result["backend"] or "cpu"


def is_smoke(result: Json) -> bool:
    return bool(result.get("smoke"))


def skip_reason(longrepr: Any) -> str:
    return str(longrepr[2] if isinstance(longrepr, tuple | list) else longrepr).removeprefix("Skipped: ")


def crash_message(longrepr: Any) -> str:
    """The exception alone. A traceback may show variables, and a report must not."""
    if (crash := getattr(longrepr, "reprcrash", None)) is not None:
        return str(crash.message)
    lines = str(getattr(longrepr, "errorstring", None) or longrepr).strip().splitlines() or [""]
    raised = [line[1:].strip() for line in lines if line.startswith("E ")]
    return raised[-1] if raised else lines[0]


def is_subtest(report: Any) -> bool:
    """pytest's own class, or that of pytest-subtests."""
    return type(report).__name__ in ("SubtestReport", "SubTestReport")


def only_skips(subtests: Sequence[Any]) -> str | None:
    """The reason, if a test had subtests and none of them ran."""
    if not subtests or not all(report.skipped and not hasattr(report, "wasxfail") for report in subtests):
        return None
    return f"all its subtests were skipped: {skip_reason(subtests[0].longrepr)}"


class Recorder:
    def __init__(self, on_result: Callable[[Json], None] = lambda _: None) -> None:
        self._on_result = on_result
        self._results: dict[str, Json] = {}
        #: The reports of the tests that have not ended, by node id and xdist worker.
        self._attempts: dict[tuple[str, object], list[Any]] = {}
        self.requirements: list[Json] = []
        self.has_manifest = False
        self.scope = Scope()
        #: Why results may be missing.
        self.incomplete_reason: str | None = None
        self.smoke_runs: list[Json] = []
        self.notices: dict[str, None] = {}
        #: What a conftest file has asked for in a rank.
        self.exit_status = 0
        #: From a new probe, where a test has shown the cached one wrong.
        self.inventory: Json | None = None

    def take_manifest(self, manifest: Json) -> None:
        self.has_manifest, self.requirements = True, manifest["requirements"]
        self.scope = decode(Scope, manifest["scope"])
        self._note_incomplete(manifest.get("omission"))
        for listed in manifest["results"]:
            known = self._results.setdefault(listed["nodeid"], listed)
            if known is not listed:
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
            result.update(getattr(report, "hwmatrix", ()))
        else:
            result.update(outcome="error", reason=_short(crash_message(report.longrepr)))
            self._note_incomplete(f"{nodeid} could not be collected")
        self._on_result(result)

    def take(self, report: Any) -> None:
        """Only a test's last report ends its attempt: under a rerun plugin, subtests come before the setup."""
        key = (report.nodeid, getattr(report, "node", None))
        self._attempts.setdefault(key, []).append(report)
        if report.outcome not in ("passed", "failed", "skipped"):  # it will be tried again
            self._take_news(_details_of(self._attempts.pop(key)))
        elif report.when not in ("setup", "call"):
            if report.when != "teardown":
                self._note_incomplete(f"an xdist worker crashed in {report.nodeid}")
            self._close(self._attempts.pop(key))

    @property
    def results(self) -> list[Json]:
        return list(self._results.values())

    def finish(self) -> list[Json]:
        while self._attempts:
            self._close(self._attempts.popitem()[1])
        return self.results

    def _note_incomplete(self, reason: str | None) -> None:
        """The first reason stands."""
        self.incomplete_reason = self.incomplete_reason or reason

    def _take_news(self, details: Json) -> None:
        """What concerns the whole run."""
        self.exit_status = self.exit_status or details.get("exit_status", 0)
        self.inventory = details.get("inventory") or self.inventory
        if "notice" in details:
            self.notices[details["notice"]] = None

    def _close(self, reports: list[Any]) -> None:
        nodeid, details = reports[0].nodeid, _details_of(reports)
        self._take_news(details)
        outcome, reason, category = _outcome_of_test(reports, details)
        result = self._results.get(nodeid) or self._results.setdefault(nodeid, new_result(nodeid, nodeid, None))
        if details:
            result["backend"] = result["backend"] or details.get("backend")
            if details.get("placed"):
                result.setdefault("requirements", None)  # it has some; only a manifest says which
            if "smoke" in details:
                result["smoke"] = True
            if "smoke_run" in details:
                self.smoke_runs.append(details["smoke_run"])
        if outcome == "not-run":
            return
        # A test that runs on every xdist worker, or twice, keeps its worst outcome.
        if SEVERITY[outcome] >= SEVERITY[result["outcome"]]:
            seconds = sum(report.duration for report in reports if not is_subtest(report))
            result.update(
                outcome=outcome, reason=reason and _short(reason), category=category, duration=round(seconds, 6)
            )
            result.update({key: details[key] for key in details.keys() & _KEPT})
            if outcome in FAILURES:
                result["where"] = details.get("where")
                result.update({key: True for key in _KEPT_OF_FAILURES if details.get(key)})
                if reports[-1].when not in ("setup", "call", "teardown"):  # xdist's report of a worker that died
                    result["crashed"] = True
                if all(report.when == "teardown" for report in reports if report.failed):
                    result["only_teardown"] = True
            elif outcome == "skipped":
                result["touched"] = None
                if any(hasattr(report, "wasxfail") for report in reports):
                    result["xfailed_early"] = True
        self._on_result(result)


def _details_of(reports: list[Any]) -> Json:
    """Our labels on all of them. A later one wins, except for the place of the first failure."""
    details: Json = {}
    for report in reports:
        first_place = details.get("where")
        details.update(getattr(report, "hwmatrix", ()))
        if first_place is not None:
            details["where"] = first_place
    return details


def _outcome_of_test(reports: list[Any], details: Json) -> tuple[str, str | None, str | None]:
    """(outcome, reason, category). A pass takes a call that passed, and a teardown after it."""
    subtests = [report for report in reports if is_subtest(report)]
    calls = [report for report in reports if report.when == "call"]
    body_ran = any(not report.skipped or hasattr(report, "wasxfail") for report in calls)
    outcomes = [
        _outcome_of(report, details, body_ran)
        for report in reports
        if report.failed or (not is_subtest(report) and (report.when == "call" or report.skipped))
    ]
    worst = max(outcomes, key=lambda each: SEVERITY[each[0]], default=_NOT_RUN)
    if worst[0] in ("passed", "xpassed"):
        if reports[-1].when != "teardown":
            return _NOT_RUN
        if reason := only_skips(subtests) or details.get(ONLY_SKIPS):
            return "skipped", reason, "other"
    return worst


def _outcome_of(report: Any, details: Json, body_ran: bool) -> tuple[str, str | None, str | None]:
    expectation = getattr(report, "wasxfail", None)
    if report.failed:
        reason = getattr(report, "hwmatrix_reason", None) or crash_message(report.longrepr)
        return "error" if report.when in ("setup", "teardown") else "failed", reason, None
    if expectation is not None and not body_ran:  # so it must not count as run
        return "skipped", f"xfailed in {report.when}: {expectation}".strip(), "other"
    if expectation is not None:
        return "xfailed" if report.skipped else "xpassed", expectation or None, None
    if report.skipped:
        return "skipped", skip_reason(report.longrepr), details.get("category") or "other"
    return "passed", None, None


def _short(reason: str) -> str:
    return one_line(reason, _REASON_LIMIT)
