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
    """The plugin that applies a known-failures file to a run."""

    def __init__(self, context: Context, cases: Cases) -> None:
        """Read the file, so that a bad line raises `InputError` before any test is collected."""
        self._context = context
        self._cases = cases
        path = context.settings.known or ""
        self._file = KnownFile.read(Path(path), (*context.known_backends, "sim"))
        self._name = os.path.basename(path)
        #: By backend and first device.
        self._situations: dict[tuple[str, tuple[int, ...]], Situation] = {}
        self._entry_of: dict[pytest.Item, KnownEntry] = {}
        #: While the running test is in its call, a report is a subtest's.
        self._is_in_call = False
        #: Whether a subtest of the running test has failed as expected.
        self._has_failed_subtest = False

    def apply(
        self, collected: Sequence[pytest.Item], selected: Set[pytest.Item], scope: Scope, blanked_ids: Mapping[str, str]
    ) -> Json:
        """Give the selected tests their entries, and return what the summary says of the file.

        An entry may name a test as pytest does, or as a report does, with its secrets blanked.
        """
        ids = {item: test_id(item) for item in collected if not _is_smoke_test(item)}
        nodeids = [item.nodeid for item in ids]
        entries = self._file.entries({*ids.values(), *nodeids, *blanked_ids.values()})
        index = KnownIndex(entries)
        matched_lines: set[int] = set()
        for item, test in ids.items():
            situation = self._situation_of(item)
            matches = index.matching(test, item.nodeid, situation)
            if test in blanked_ids:
                blanked_nodeid = blanked_ids.get(item.nodeid, item.nodeid)
                by_blanked_id = index.matching(blanked_ids[test], blanked_nodeid, situation)
                matches = sorted({*matches, *by_blanked_id})
            matched_lines.update(entry.line for entry in matches)
            if matches and item in selected:
                self._mark(item, matches[-1])  # the last entry wins

        unmatched = [entry for entry in entries if entry.line not in matched_lines]
        used_lines = {entry.line for entry in self._entry_of.values()}
        return {
            "name": self._name,
            "entries": len(entries),
            "used": len(used_lines),
            "stale": self._describe_stale(unmatched, index, scope),
        }

    def _describe_stale(self, unmatched: Sequence[KnownEntry], index: KnownIndex, scope: Scope) -> list[str]:
        """List the entries that match no test, although this run would have collected their tests."""
        config = self._context.config
        if self._context.settings.only or any(config.getoption(name, None) for name in _SELECTING_OPTIONS):
            return []
        sections = {entry.section for entry in unmatched}
        situations = self._situations.values()
        in_force = {section for section in sections if any(index.holds(section, each) for each in situations)}
        return [
            f"line {entry.line}: {entry.kind} {entry.id.test}"
            for entry in unmatched
            if entry.section in in_force and scope.covers(entry.id)
        ]

    def _situation_of(self, item: pytest.Item) -> Situation:
        """Return what the headings of the file's sections can say about a test."""
        case = case_of(item)
        backend = case.backend if case and case.backend else "cpu"
        first_device = case.verdict.devices[:1] if case else ()
        key = (backend, first_device)
        if key not in self._situations:
            inventory = self._context.inventory
            archs = tuple(device.arch for device in inventory.backend(backend).devices if device.index in first_device)
            runner = self._context.settings.runner_name
            is_simulated = inventory.evidence == "simulated"
            self._situations[key] = Situation(backend, archs, inventory.versions, runner, is_simulated)
        return self._situations[key]

    def _mark(self, item: pytest.Item, entry: KnownEntry) -> None:
        """Give a test the skip or the xfail mark that its entry stands for."""
        case = case_of(item)
        if case is not None and not case.devices:  # it is skipped, or has an error that no entry excuses
            return
        self._entry_of[item] = entry
        item.stash[KNOWN] = entry.kind
        reason = f"listed as {entry.kind} in {self._name}:{entry.line}"
        if entry.id.comment:
            reason += f": {entry.id.comment.lstrip('# ')}"
        if entry.kind == "skip":
            item.add_marker(pytest.mark.skip(reason=reason))
            return
        # pytest's own strictness would fail a test for each of its subtests that passes.
        item.add_marker(pytest.mark.xfail(reason=reason, strict=False), append=False)
        if entry.kind == "crash":
            self._cases.isolate(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None]:
        __tracebackhide__ = True
        self._is_in_call = True
        self._has_failed_subtest = False
        try:
            return (yield)
        finally:
            self._is_in_call = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_in_call and is_subtest(report) and report.skipped and hasattr(report, "wasxfail"):
            self._has_failed_subtest = True

    def enforce(self, report: pytest.TestReport, item: pytest.Item) -> None:
        """Note a test's entry on its report, and fail the test if it has passed against a strict one."""
        entry = self._entry_of.get(item)
        if entry is None:
            return
        details = details_of(report)
        details.known = entry.kind
        has_passed_unexpectedly = report.passed and hasattr(report, "wasxfail")
        if not has_passed_unexpectedly or self._is_in_call:
            return
        if self._has_failed_subtest:
            report.outcome = "skipped"  # with `wasxfail`, that is an expected failure
        elif entry.kind in STRICT_KINDS:
            advice = "Remove the entry, or let `hwmatrix known` do it."
            report.outcome = "failed"
            report.longrepr = f"[XPASS(strict)] It passes, but is {report.wasxfail}. {advice}"
            del report.wasxfail
            details.unexpected_pass = True


def _is_smoke_test(item: pytest.Item) -> bool:
    case = case_of(item)
    return case is not None and case.is_smoke
