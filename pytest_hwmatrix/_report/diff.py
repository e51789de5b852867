"""What has changed between two fleets. Real and simulated results are compared apart, and plans not at all."""

from collections import Counter
from collections.abc import Iterator

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._report.merge import PASSED, Entry, Lane, Merged, Runner
from pytest_hwmatrix._report.recorder import STRICT_PASS
from pytest_hwmatrix._report.run import situation_of
from pytest_hwmatrix._report.runner_changes import environment_changes, successors
from pytest_hwmatrix._select.conditions import Situation
from pytest_hwmatrix._select.known import KnownFile, KnownIndex

SCHEMA = 1
_Column = tuple[str | None, str]


def build_diff(old: Merged, new: Merged, known: KnownFile | None = None) -> Json:
    return _Diff(old, new, known).build()


def is_bad(diff: Json) -> bool:
    lost = any(report["tests"] for report in diff["missing_reports"])
    return bool(diff["newly_failing"] or diff["stopped_running"] or lost)


class _Diff:
    def __init__(self, old: Merged, new: Merged, known: KnownFile | None) -> None:
        self._old, self._new = old, new
        self._before, self._after = _by_column(old), _by_column(new)
        self._successor = successors(
            *([each for each in side.runners if each.evidence != "planned"] for side in (old, new))
        )
        self._collected = set().union(*(lane.entries for lanes in self._after.values() for lane in lanes))
        self._known = known and KnownIndex(known.entries(self._collected))
        self._situations: dict[Lane, Situation] = {}
        self._found: dict[str, list[Json]] = {"newly_failing": [], "fixed": [], "stopped_running": []}
        self._removed: set[str] = set()
        self._excused = 0
        #: By old runner: how many of its tests have no result because its report is missing or cut short.
        self._unaccounted: Counter[Runner] = Counter()
        self._gaps = {runner: self._gap_in(runner) for runner in old.runners if runner.evidence != "planned"}

    def build(self) -> Json:
        for column in {**self._before, **self._after}:
            for test in self._changed(column):
                self._compare(test, column)
        self._compare_smoke_tests()
        return {
            "schema": SCHEMA,
            **{
                name: sorted(found, key=lambda each: (each["test"], each["backend"] or ""))
                for name, found in self._found.items()
            },
            "removed": [{"test": test} for test in sorted(self._removed)],
            "environment": [change for pair in self._successor.items() for change in environment_changes(*pair)],
            "missing_reports": list(self._missing_reports()),
            "known": self._excused,
        }

    def _changed(self, column: _Column) -> set[str]:
        """Those that any runner has another result for. Equal entries are one object."""
        before, after = self._before.get(column, []), self._after.get(column, [])
        tests: set[str] = set()
        unpaired = dict.fromkeys(after)
        for old in before:
            new = next((lane for lane in unpaired if lane.runner is self._successor.get(old.runner)), None)
            entries = {} if new is None else new.entries
            tests.update([test for test, entry in old.entries.items() if entries.get(test) is not entry])
            if new is not None:
                del unpaired[new]
                tests.update(new.nodeids.keys() - old.entries.keys())
        return tests.union(*(lane.nodeids for lane in unpaired))

    def _compare(self, test: str, column: _Column) -> None:
        before, after = (
            {lane: lane.entries[test] for lane in side.get(column, ()) if test in lane.entries}
            for side in (self._before, self._after)
        )
        subject = {"test": test, "backend": column[0], "evidence": column[1]}
        # Each runner's earlier result, under its present self.
        earlier = {self._successor.get(lane.runner): entry for lane, entry in before.items()}
        failed_before = any(entry.has_failed for entry in before.values())
        failing = {lane: entry for lane, entry in after.items() if entry.has_failed and not self._is_mended(entry)}
        fresh = {
            lane: entry
            for lane, entry in failing.items()
            if not failed_before
            or (lane.runner in earlier and earlier[lane.runner].has_run and not earlier[lane.runner].has_failed)
        }
        if unexcused := {lane: entry for lane, entry in fresh.items() if self._kind(test, lane) is None}:
            first = next(iter(unexcused.values()))
            details = {"runners": _names(unexcused), "message": first.reason or "", "where": first.where}
            self._found["newly_failing"].append(subject | details)
        self._excused += bool(fresh and not unexcused)
        if failing:
            return
        passing = [
            lane for lane, entry in after.items() if entry.outcome in ("passed", "xpassed") or self._is_mended(entry)
        ]
        was_wrong = failed_before or any(entry.outcome == "xfailed" for entry in before.values())
        # That it still passes where it always did says nothing of a runner that has gone.
        news = [lane for lane in passing if lane.runner not in earlier or earlier[lane.runner].severity != PASSED]
        is_right = all(entry.outcome != "xfailed" for entry in after.values())
        if was_wrong and is_right and any(self._kind(test, lane) != "flaky" for lane in news):
            self._found["fixed"].append(subject)
        self._check_that_it_runs(subject, before, after)

    def _check_that_it_runs(self, subject: Json, before: dict[Lane, Entry], after: dict[Lane, Entry]) -> None:
        test, ran = subject["test"], [lane for lane in before if lane.has_run(subject["test"])]
        collector = None if test in self._collected else self._collector_over(test)
        if test not in self._collected and collector is None and any(not self._gaps[lane.runner] for lane in before):
            self._removed.update({test} - self._old.collectors)
            return
        successors = {self._successor.get(lane.runner) for lane in ran}
        skips = {
            lane: entry for lane, entry in after.items() if entry.outcome == "skipped" and lane.runner in successors
        }
        if not skips and (not ran or self._runs_elsewhere(subject, after)):  # shards trade tests, and that is no change
            return
        if not skips and (cut_short := {lane.runner for lane in ran if self._gaps[lane.runner]}):
            self._unaccounted.update(cut_short)
        elif skips and all(self._kind(test, lane) == "skip" for lane in skips):
            self._excused += 1
        else:
            entry = max(
                [*skips.values()] or [*after.values(), *filter(None, [collector])],
                key=lambda each: each.severity,
                default=None,
            )
            runners = _names(skips) or sorted({runner.name for runner in successors if runner})
            self._found["stopped_running"].append(
                subject | {"reason": _reason(entry, subject["backend"]), "runners": runners}
            )

    def _runs_elsewhere(self, subject: Json, after: dict[Lane, Entry]) -> bool:
        """A test that has gained or lost its backend, as by adoption, has not stopped."""
        backend, lanes = subject["backend"], list(after)
        if not lanes and backend in (None, "cpu"):
            others = [
                column for column in self._after if column[1] == subject["evidence"] and None in (backend, column[0])
            ]
            lanes = [lane for column in others for lane in self._after[column]]
        return any(lane.has_run(subject["test"]) for lane in lanes)

    def _collector_over(self, test: str) -> Entry | None:
        """Of a module or a folder that is now skipped whole, or can't be collected."""
        for name in self._new.collectors:
            if test.startswith((f"{name}::", f"{name}/")) or name == ".":
                return next(lane.entries[name] for lane in self._new.lanes if name in lane.entries)
        return None

    def _compare_smoke_tests(self) -> None:
        earlier = {test for test, _, _ in self._old.smoke_failures}
        self._found["newly_failing"] += [
            {
                "test": test,
                "backend": None,
                "evidence": "real",
                "runners": [runner],
                "message": reason or "",
                "where": None,
            }
            for test, runner, reason in self._new.smoke_failures
            if test not in earlier
        ]

    def _gap_in(self, old: Runner) -> str | None:
        """Why this runner's new results are not all there, if they aren't."""
        if (new := self._successor.get(old)) is None:
            return "has no new report"
        if new.incomplete_reason is not None:
            return f"has an incomplete report ({new.incomplete_reason})"
        runs_before, runs_now = (sum(each.mode == "run" for each in runner.headings) for runner in (old, new))
        return f"has {runs_now} of its {runs_before} reports" if runs_now < runs_before else None

    def _missing_reports(self) -> Iterator[Json]:
        for old, gap in self._gaps.items():
            if gap is not None:
                name = self._successor.get(old, old).name
                yield {"runner": name, "side": "new", "reason": gap, "tests": self._unaccounted[old]}
        for runner in self._new.runners:
            if runner not in self._successor.values() and runner.incomplete_reason and runner.evidence != "planned":
                reason = f"has an incomplete report ({runner.incomplete_reason})"
                yield {"runner": runner.name, "side": "new", "reason": reason, "tests": 0}
        for old in self._gaps:
            if old.incomplete_reason is not None:
                reason = f"had an incomplete report ({old.incomplete_reason}), so a failure may be older than it seems"
                yield {"runner": old.name, "side": "old", "reason": reason, "tests": 0}

    def _kind(self, test: str, lane: Lane) -> str | None:
        if not self._known:
            return None
        if lane not in self._situations:
            self._situations[lane] = situation_of(lane.runner.headings[0], lane.backend)
        found = self._known.matching(test, lane.nodeids.get(test, test), self._situations[lane])
        return found[-1].kind if found else None

    def _is_mended(self, entry: Entry) -> bool:
        """It fails its run only for passing while it is listed."""
        return bool(self._known) and (entry.reason or "").startswith(f"{STRICT_PASS} It passes")


def _by_column(merged: Merged) -> dict[_Column, list[Lane]]:
    columns: dict[_Column, list[Lane]] = {}
    for lane in merged.lanes:
        if lane.runner.evidence != "planned":
            columns.setdefault((lane.backend, lane.runner.evidence), []).append(lane)
    return columns


def _names(lanes: dict[Lane, Entry]) -> list[str]:
    return sorted({lane.runner.name for lane in lanes})


def _reason(entry: Entry | None, backend: str | None) -> str:
    if entry is None:
        return f"unreported: no runner has a case for {backend or 'it'} any more"
    return f"{entry.outcome}: {entry.reason}" if entry.reason else entry.outcome
