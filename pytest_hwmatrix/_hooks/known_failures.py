"""`--hw-known`: gives each test the entry that applies to it, and fails those that should have failed."""

import os
from collections.abc import Generator, Mapping, Sequence, Set
from pathlib import Path

import pytest

from pytest_hwmatrix._hooks.cases import Cases, test_id
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.details import details_of, is_subtest
from pytest_hwmatrix._model.ids import Scope
from pytest_hwmatrix._select.known_file import STRICT_KINDS, KnownEntry, KnownFile, KnownIndex, Situation
from pytest_hwmatrix._state import KNOWN, Context, case_of

_SELECTING_OPTIONS = ("keyword", "markexpr", "deselect")


class KnownFailures:
    def __init__(self, context: Context, cases: Cases) -> None:
        """Raises `InputError`, so that a bad line is refused before any test is collected."""
        self._context, self._cases = context, cases
        self._file = KnownFile.read(Path(context.settings.known or ""), (*context.known_backends, "sim"))
        self._name = os.path.basename(context.settings.known or "")
        self._situations: dict[tuple[str, tuple[int, ...]], Situation] = {}
        self._entry_of: dict[pytest.Item, KnownEntry] = {}
        #: Of the running test: whether it is in its call, and whether a subtest has failed as expected.
        self._in_call = self._has_failed_subtest = False

    def apply(
        self, collected: Sequence[pytest.Item], selected: Set[pytest.Item], scope: Scope, blanked_ids: Mapping[str, str]
    ) -> Json:
        """Gives the selected tests their entries, and returns what the summary says.

        An entry may name a test as pytest does, or as a report does, with its secrets blanked.
        """
        ids = {item: test_id(item) for item in collected if not getattr(case_of(item), "is_smoke", False)}
        entries = self._file.entries({*ids.values(), *(item.nodeid for item in ids), *blanked_ids.values()})
        index = KnownIndex(entries)
        matched: set[int] = set()
        for item, test in ids.items():
            situation = self._situation_of(item)
            found = index.matching(test, item.nodeid, situation)
            if test in blanked_ids:
                blanked_nodeid = blanked_ids.get(item.nodeid, item.nodeid)
                found = sorted({*found, *index.matching(blanked_ids[test], blanked_nodeid, situation)})
            if found:
                matched.update(entry.line for entry in found)
                if item in selected:
                    self._mark(item, found[-1])
        situations = self._situations.values()
        in_force = {
            each for each in {entry.section for entry in entries} if any(index.holds(each, at) for at in situations)
        }
        config = self._context.config
        is_selective = self._context.settings.only or any(config.getoption(name, None) for name in _SELECTING_OPTIONS)
        stale = [
            f"line {entry.line}: {entry.kind} {entry.id.test}"
            for entry in entries
            if entry.line not in matched and entry.section in in_force
            if not is_selective and scope.covers(entry.id)
        ]
        used = {entry.line for entry in self._entry_of.values()}
        return {"name": self._name, "entries": len(entries), "used": len(used), "stale": stale}

    def _situation_of(self, item: pytest.Item) -> Situation:
        case, inventory = case_of(item), self._context.inventory
        backend, indices = key = (case.backend or "cpu", case.verdict.devices[:1]) if case else ("cpu", ())
        if key not in self._situations:
            archs = tuple(device.arch for device in inventory.backend(backend).devices if device.index in indices)
            runner = self._context.settings.runner_name
            self._situations[key] = Situation(
                backend, archs, inventory.versions, runner, inventory.evidence == "simulated"
            )
        return self._situations[key]

    def _mark(self, item: pytest.Item, entry: KnownEntry) -> None:
        case = case_of(item)
        if case is not None and not case.devices:  # it is skipped, or has an error that no entry excuses
            return
        self._entry_of[item], item.stash[KNOWN] = entry, entry.kind
        place = f"{self._name}:{entry.line}" + (f": {entry.id.comment.lstrip('# ')}" if entry.id.comment else "")
        if entry.kind == "skip":
            item.add_marker(pytest.mark.skip(reason=f"listed as skip in {place}"))
            return
        # pytest's own strictness would fail a test for each of its subtests that passes.
        item.add_marker(pytest.mark.xfail(reason=f"listed as {entry.kind} in {place}", strict=False), append=False)
        if entry.kind == "crash":
            self._cases.isolate(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        self._in_call, self._has_failed_subtest = True, False
        try:
            return (yield)
        finally:
            self._in_call = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._in_call and is_subtest(report) and report.skipped and hasattr(report, "wasxfail"):
            self._has_failed_subtest = True

    # Outermost, to see the outcome of a test that has run elsewhere.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (entry := self._entry_of.get(item)) is None:
            return report
        details_of(report).known = entry.kind
        if report.passed and hasattr(report, "wasxfail") and not self._in_call:
            if self._has_failed_subtest:
                report.outcome = "skipped"
            elif entry.kind in STRICT_KINDS:
                advice = "Remove the entry, or let `hwmatrix known` do it."
                report.outcome, report.longrepr = (
                    "failed",
                    f"[XPASS(strict)] It passes, but is {report.wasxfail}. {advice}",
                )
                del report.wasxfail
                details_of(report).unexpected_pass = True
        return report
