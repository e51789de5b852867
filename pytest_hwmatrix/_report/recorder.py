"""Folds pytest's reports into one result per test. Results are plain dicts, in the report's JSON form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.details import (
    MEASUREMENTS,
    Details,
    crash_message,
    details_of,
    is_subtest,
    only_skips,
    skip_reason,
)
from pytest_hwmatrix._model.ids import Scope
from pytest_hwmatrix._model.words import one_line

#: Best first. A test has the worst outcome of its phases.
Outcome = Literal["deselected", "not-run", "skipped", "would-run", "passed", "xfailed", "xpassed", "error", "failed"]
OUTCOMES: tuple[str, ...] = get_args(Outcome)
SEVERITY = {outcome: position for position, outcome in enumerate(OUTCOMES)}
RAN = frozenset({"passed", "failed", "xfailed", "xpassed"})
FAILURES = frozenset({"failed", "error"})
_KEPT = frozenset({*MEASUREMENTS, "known", "by_default", "refused", "shared_device"})
_KEPT_OF_FAILURES = ("where", "crashed", "unexpected_pass")
_NOT_RUN = ("not-run", None, None)
_REASON_LIMIT = 1000
#: The attribute of pytest's reports that has their reason without secrets, in a run that writes a report.
BLANKED_REASON = "hwmatrix_blanked"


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


def reason_of(report: Any) -> str:
    """Why a phase or a collector failed, was skipped or was expected to fail. It is empty for a plain pass."""
    if (blanked := getattr(report, BLANKED_REASON, None)) is not None:
        return str(blanked)
    if report.failed:
        return getattr(report, "hwmatrix_reason", None) or crash_message(report.longrepr)
    if hasattr(report, "wasxfail"):
        return str(report.wasxfail or "")
    return skip_reason(report.longrepr) if report.skipped else ""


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
        #: By test: the ranks that allocated on another rank's card.
        self.on_other_cards: dict[str, Sequence[int]] = {}
        #: What a conftest file has asked for in a rank.
        self.exit_status = 0
        #: Set once the check of a cached card has found a fault.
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
            result.update(outcome="skipped", category="other", reason=_short(reason_of(report)))
            result.update(details_of(report).only(["category", "limits"]))
        else:
            result.update(outcome="error", reason=_short(reason_of(report)))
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

    def _take_news(self, details: Details) -> None:
        self.exit_status = self.exit_status or details.exit_status
        self.inventory = details.inventory or self.inventory
        self.notices |= dict.fromkeys(details.notices)

    def _close(self, reports: list[Any]) -> None:
        nodeid, details = reports[0].nodeid, _details_of(reports)
        self._take_news(details)
        own = [report for report in reports if not is_subtest(report)]
        outcome, reason, category = _outcome_of_test(reports, own, details)
        result = self._results.get(nodeid) or self._results.setdefault(nodeid, new_result(nodeid, nodeid, None))
        result["backend"] = result["backend"] or details.backend
        if details.smoke:
            result["smoke"] = True
        if details.on_other_cards:
            self.on_other_cards[nodeid] = details.on_other_cards
        if details.has_needs:
            result.setdefault("requirements", None)  # only a manifest says which
        if details.smoke_run is not None:
            self.smoke_runs.append(details.smoke_run)
        if outcome == "not-run":
            return
        # A test that runs on every xdist worker, or twice, keeps its worst outcome.
        if SEVERITY[outcome] >= SEVERITY[result["outcome"]]:
            seconds = round(sum([report.duration for report in own]), 6)
            result.update(outcome=outcome, reason=reason and _short(reason), category=category, duration=seconds)
            result.update(details.only(_KEPT))
            if outcome in FAILURES:
                result.update(details.only(_KEPT_OF_FAILURES))
                if reports[-1].when not in ("setup", "call", "teardown"):  # xdist's report of a worker that died
                    result["crashed"] = True
                if all(report.when == "teardown" for report in reports if report.failed):
                    result["only_teardown"] = True
            elif outcome == "skipped":
                result["touched"] = None
                result.pop("shared_device", None)
                if category == "other" and any(hasattr(report, "wasxfail") for report in reports):
                    result["xfailed_early"] = True
        self._on_result(result)


def _details_of(reports: list[Any]) -> Details:
    """Most often, all reports of a test have the same ones."""
    details = Details(dict(getattr(reports[0], "hwmatrix", ())))
    for report in reports[1:]:
        if (later := getattr(report, "hwmatrix", None)) and later != vars(details):
            details.add(Details(later))
    return details


def _outcome_of_test(reports: list[Any], own: list[Any], details: Details) -> tuple[str, str | None, str | None]:
    """(outcome, reason, category). A pass takes a call that passed, and a teardown after it. `own` are no subtests."""
    worst: tuple[str, str | None, str | None] = _NOT_RUN
    for report in reports:
        if report.outcome == "failed" or ((report.when == "call" or report.outcome == "skipped") and report in own):
            found = _outcome_of(report, details, reports)
            worst = found if SEVERITY[found[0]] > SEVERITY[worst[0]] else worst
    if worst[0] in ("passed", "xpassed"):
        if reports[-1].when != "teardown":
            return _NOT_RUN
        if reason := details.only_skips or (len(own) < len(reports) and only_skips(list(filter(is_subtest, reports)))):
            return "skipped", reason, "other"
    return worst


def _outcome_of(report: Any, details: Details, reports: list[Any]) -> tuple[str, str | None, str | None]:
    reason = reason_of(report)
    if report.failed:
        return "error" if report.when in ("setup", "teardown") else "failed", reason, None
    if getattr(report, "wasxfail", None) is not None:
        if not any(map(_shows_that_the_body_ran, reports)):  # so it must not count as run
            return "skipped", f"xfailed in {report.when}: {reason}".strip(), "other"
        return "xfailed" if report.skipped else "xpassed", reason or None, None
    if report.skipped:
        return "skipped", reason, details.category or "other"
    return "passed", None, None


def _shows_that_the_body_ran(report: Any) -> bool:
    return bool(report.when == "call" and (not report.skipped or hasattr(report, "wasxfail")))


@functools.lru_cache(256)
def _short(reason: str) -> str:
    return one_line(reason, _REASON_LIMIT)
