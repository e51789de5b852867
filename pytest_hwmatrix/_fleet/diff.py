"""What has changed between two fleets. Real and simulated results are compared apart, and plans not at all."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_hwmatrix._fleet.merge import PASSED, ColumnKey, Entry, Lane, Merged, Runner
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.ids import WrittenId
from pytest_hwmatrix._model.words import count_of, listed
from pytest_hwmatrix._report.run import Heading, situation_of
from pytest_hwmatrix._select.known_file import KINDS, KINDS_FOR_A_CRASH, KnownFile, KnownIndex, Situation

SCHEMA = 1


def build_diff(old: Merged, new: Merged, known: KnownFile | None = None) -> Json:
    return _Diff(old, new, known).build()


def is_bad(diff: Json) -> bool:
    lost = any(report["tests"] for report in diff["missing_reports"])
    return bool(diff["newly_failing"] or diff["stopped_running"] or lost)


class _Diff:
    def __init__(self, old: Merged, new: Merged, known: KnownFile | None) -> None:
        self._old, self._new = old, new
        self._before, self._after = _by_column(old), _by_column(new)
        self._successor = successors(_measured(old), _measured(new))
        #: Each old lane's present self.
        self._successor_lane = {old: new for column in self._before for old, new in self._paired(column)}
        self._collected: dict[str, set[str]] = {"real": set(), "simulated": set()}
        #: By runner: the modules and folders that it now skips whole.
        self._skipped_whole: dict[Runner, dict[str, Entry]] = {}
        for lane in itertools.chain.from_iterable(self._after.values()):
            self._collected[lane.runner.evidence].update(lane.entries)
            skipped = self._skipped_whole.setdefault(lane.runner, {})
            for name in new.collectors & lane.entries.keys():
                if not lane.entries[name].has_failed:
                    skipped[name] = lane.entries[name]
        self._known = known and KnownIndex(known.entries(set().union(*self._collected.values())))
        self._situations: dict[Lane, Situation] = {}
        self._found: dict[str, list[Json]] = {"newly_failing": [], "fixed": [], "stopped_running": []}
        self._removed: set[str] = set()
        self._excused = 0
        #: By old runner: how many of its tests have no result because its report is missing or cut short.
        self._unaccounted: Counter[Runner] = Counter()
        #: By old runner: its tests that a narrower run has not looked for.
        self._left_out: dict[Runner, set[str]] = {}
        self._gaps = {runner: self._gap_in(runner) for runner in _measured(old)}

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
            "_runs": {"Old": _run_of(self._old), "New": _run_of(self._new)},
        }

    def _paired(self, column: ColumnKey) -> Iterator[tuple[Lane, Lane]]:
        """One name may stand for machines of several architectures, and a machine may get new cards."""
        before, after = list(self._before[column]), list(self._after.get(column, ()))
        for needs_same_arch in (True, False):
            for old, new in itertools.product(list(before), list(after)):
                fits = new.runner is self._successor.get(old.runner) and (new.arch == old.arch or not needs_same_arch)
                if fits and old in before and new in after:
                    before.remove(old)
                    after.remove(new)
                    yield old, new

    def _changed(self, column: ColumnKey) -> set[str]:
        """Those that fail, or that any runner has another result for. Equal entries are one object."""
        tests: set[str] = set().union(*(lane.nodeids for lane in self._after.get(column, ())))
        for old in self._before.get(column, ()):
            entries = self._successor_lane[old].entries if old in self._successor_lane else {}
            tests.update([test for test, entry in old.entries.items() if entries.get(test) is not entry])
        return tests

    def _compare(self, test: str, column: ColumnKey) -> None:
        before, after = (_entries(test, side.get(column, ())) for side in (self._before, self._after))
        subject = {"test": test, "backend": column[0], "evidence": column[1]}
        earlier = {self._successor_lane[lane]: entry for lane, entry in before.items() if lane in self._successor_lane}
        history = before or _entries(test, _twins(column, self._before))
        failed_before = any(entry.has_failed for entry in history.values())
        failing = {lane: entry for lane, entry in after.items() if entry.has_failed and not self._is_mended(entry)}
        was_fine = {lane for lane, entry in earlier.items() if entry.has_run and not entry.has_failed}
        fresh = {lane: entry for lane, entry in failing.items() if not failed_before or lane in was_fine}
        # It is expected now, but it has passed until now.
        fresh |= {
            lane: entry._replace(reason=_reason(entry, None))
            for lane, entry in after.items()
            if entry.outcome == "xfailed" and lane in earlier and earlier[lane].severity == PASSED
        }
        if unexcused := {lane: entry for lane, entry in fresh.items() if not self._is_known(test, lane, entry)}:
            first = next(iter(unexcused.values()))
            details = {"runners": _names(unexcused), "message": first.reason or "", "where": first.where}
            self._found["newly_failing"].append(subject | details | first.sharing)
        elif fresh:
            self._excused += 1
        was_wrong = failed_before or any(entry.outcome == "xfailed" for entry in before.values())
        is_right = not failing and all(entry.outcome != "xfailed" for entry in after.values())
        # That it still passes where it always did says nothing of a runner that has gone.
        newly_passing = [
            lane
            for lane, entry in after.items()
            if entry.outcome in ("passed", "xpassed") or self._is_mended(entry)
            if lane not in earlier or earlier[lane].severity != PASSED
        ]
        if was_wrong and is_right and any(self._kind(test, lane) != "flaky" for lane in newly_passing):
            self._found["fixed"].append(subject | min((after[lane].sharing for lane in newly_passing), key=len))
        self._check_that_it_runs(subject, column, before, after)

    def _check_that_it_runs(
        self, subject: Json, column: ColumnKey, before: dict[Lane, Entry], after: dict[Lane, Entry]
    ) -> None:
        test = subject["test"]
        ran = [lane for lane in before if lane.has_run(test)]
        if skips := {lane: skip for lane in ran if (skip := self._skip_since(test, lane))}:
            if all(self._is_known_skip(test, lane, skip) for lane, skip in skips.items()):
                self._excused += 1
            else:
                self._stop(subject, list(skips), next(iter(skips.values())))
        elif test not in self._collected[column[1]] and any(not self._gaps[lane.runner] for lane in ran or before):
            if any(self._skip_since(test, lane) for lane in before):
                return
            if narrowed := [lane.runner for lane in before if self._has_left_out(test, lane.runner)]:
                self._left_out.setdefault(narrowed[0], set()).add(test)
            else:
                self._removed.update({test} - self._old.collectors)
        elif ran and not self._goes_on(test, column, after):
            if cut_short := {lane.runner for lane in ran if self._gaps[lane.runner]}:
                self._unaccounted.update(cut_short)
            else:
                self._stop(subject, ran, max(after.values(), key=lambda entry: entry.severity, default=None))

    def _has_left_out(self, test: str, old: Runner) -> bool:
        new = self._successor.get(old)
        if new is None or any(_covers(each, test) for each in _measured(self._new) if each.evidence == old.evidence):
            return False
        return any(each.narrowed or (each.has_scope and _covers(old, test)) for each in new.headings)

    def _skip_since(self, test: str, old: Lane) -> Entry | None:
        """The skip that the same runner now has for the test, or for its module or folder."""
        if old in self._successor_lane and (entry := self._successor_lane[old].entries.get(test)) is not None:
            return entry if entry.outcome == "skipped" else None
        whole = self._skipped_whole.get(self._successor.get(old.runner, old.runner), {})
        parents = (test[: boundary.start()] for boundary in re.finditer("::|/", test))
        return next((whole[name] for name in parents if name in whole), None) if whole else None

    def _goes_on(self, test: str, column: ColumnKey, after: dict[Lane, Entry]) -> bool:
        """Shards may trade tests, and an error is reported as a failure."""
        found = after or _entries(test, _twins(column, self._after))
        return any(lane.has_run(test) or entry.has_failed for lane, entry in found.items())

    def _stop(self, subject: Json, lanes: list[Lane], entry: Entry | None) -> None:
        runners = sorted({self._successor.get(lane.runner, lane.runner).name for lane in lanes})
        self._found["stopped_running"].append(
            subject | {"reason": _reason(entry, subject["backend"]), "runners": runners}
        )

    def _compare_smoke_tests(self) -> None:
        earlier = {(test, self._successor.get(runner)) for test, runner, _ in self._old.smoke_failures}
        self._found["newly_failing"] += [
            {"test": test, "backend": None, "evidence": runner.evidence, "runners": [runner.name]}
            | {"message": reason or "", "where": None}
            for test, runner, reason in self._new.smoke_failures
            if (test, runner) not in earlier and not runner.is_plan
        ]

    def _gap_in(self, old: Runner) -> str | None:
        """Why this runner's new results are not all there, if they aren't."""
        if (new := self._successor.get(old)) is None:
            others = {each.evidence for each in self._new.runners}
            why = f": {old.evidence} results are not compared with {listed(sorted(others))} ones"
            return "has no new report" + ("" if old.evidence in others else why)
        if new.incomplete_reason is not None:
            return f"has an incomplete report ({new.incomplete_reason})"
        if any(old.counts) and not any(new.counts):
            return "has a new report that collected no test"
        runs_before, runs_now = (sum(each.mode == "run" for each in runner.headings) for runner in (old, new))
        return f"has {runs_now} of its {runs_before} reports" if runs_now < runs_before else None

    def _missing_reports(self) -> Iterator[Json]:
        for old, gap in self._gaps.items():
            if gap is not None:
                name = self._successor.get(old, old).name
                yield {"runner": name, "side": "new", "reason": gap, "tests": self._unaccounted[old]}
        for old, tests in self._left_out.items():
            reason = (
                f"ran a narrower part of the suite, which leaves {count_of(len(tests), 'test')} out of this comparison"
            )
            yield {"runner": self._successor[old].name, "side": "new", "reason": reason, "tests": 0}
        for runner in _measured(self._new):
            if runner not in self._successor.values() and runner.incomplete_reason:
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

    def _is_known(self, test: str, lane: Lane, failure: Entry) -> bool:
        covering = KINDS_FOR_A_CRASH if failure.crashed else KINDS
        return not failure.refused and self._kind(test, lane) in covering

    def _is_known_skip(self, test: str, old: Lane, skip: Entry) -> bool:
        was_listed = bool(self._known) and skip.is_listed
        return was_listed or self._kind(test, self._successor_lane.get(old, old)) == "skip"

    def _is_mended(self, entry: Entry) -> bool:
        """It fails its run only for passing while it is listed."""
        return entry.has_failed and entry.is_listed


def _run_of(merged: Merged) -> Json:
    names = [each.name + ("" if each.evidence == "real" else f" ({each.evidence})") for each in merged.runners]
    dates = [heading.created for runner in merged.runners for heading in runner.headings if heading.created]
    return {"runners": names, "dates": dates}


def _covers(runner: Runner, test: str) -> bool:
    return any(heading.scope.covers(WrittenId(test, False, "")) for heading in runner.headings)


def _measured(merged: Merged) -> list[Runner]:
    return [runner for runner in merged.runners if not runner.is_plan]


def _by_column(merged: Merged) -> dict[ColumnKey, list[Lane]]:
    columns: dict[ColumnKey, list[Lane]] = {}
    for lane in merged.lanes:
        if not lane.runner.is_plan:
            columns.setdefault((lane.backend, lane.runner.evidence), []).append(lane)
    return columns


def _entries(test: str, lanes: Iterable[Lane]) -> dict[Lane, Entry]:
    return {lane: lane.entries[test] for lane in lanes if test in lane.entries}


def _twins(column: ColumnKey, side: dict[ColumnKey, list[Lane]]) -> list[Lane]:
    """Where a test of this column is if it has gained or lost its backend, as by adoption."""
    backend, evidence = column
    others = [other for other in side if other[1] == evidence and None in (backend, other[0])]
    return [lane for other in others for lane in side[other]]


def _names(lanes: dict[Lane, Entry]) -> list[str]:
    return sorted({lane.runner.name for lane in lanes})


def _reason(entry: Entry | None, backend: str | None) -> str:
    if entry is None:
        return f"unreported: no runner has a case for {backend or 'it'} any more"
    return f"{entry.outcome}: {entry.reason}" if entry.reason else entry.outcome


def successors(old: Sequence[Runner], new: Sequence[Runner]) -> dict[Runner, Runner]:
    """By name. Hosted runners have another each time, so those left over pair up if their backends are alike."""
    named = {(runner.name, runner.evidence): runner for runner in new}
    pairs = {runner: named[key] for runner in old if (key := (runner.name, runner.evidence)) in named}
    gone, fresh = [each for each in old if each not in pairs], [each for each in new if each not in pairs.values()]
    if len(old) == len(new) == 1 and old[0].evidence == new[0].evidence:
        return {old[0]: new[0]}
    for kind in set(map(_kind, gone)):
        before, after = (sorted((each for each in side if _kind(each) == kind), key=_order) for side in (gone, fresh))
        if len(before) == len(after):
            pairs.update(zip(before, after, strict=True))
    return pairs


def _kind(runner: Runner) -> tuple[str, ...]:
    inventory = runner.headings[0].inventory
    return runner.evidence, *(inventory.present() if inventory else ())


def _order(runner: Runner) -> tuple[list[str], str]:
    return [value for what, value in _facts(runner).items() if what.endswith(" cards")], runner.name


def environment_changes(old: Runner, new: Runner) -> list[Json]:
    before, after = _facts(old), _facts(new)
    if all(each.packages is not None for runner in (old, new) for each in runner.headings):
        # What torch says of itself stays, since it names the build.
        before |= {name: version for name, version in _packages(old).items() if name not in before}
        after |= {name: version for name, version in _packages(new).items() if name not in after}
    changes = []
    for what in before | after:
        # Cards that have come or gone show in the count.
        is_in_count = what.endswith(" cards") and not (what in before and what in after)
        if before.get(what) != after.get(what) and not is_in_count:
            absent = "0" if what.endswith(" devices") else None
            was, now = before.get(what, absent), after.get(what, absent)
            changes.append({"runner": new.name, "what": what, "old": was, "new": now})
    return changes


def _facts(runner: Runner) -> dict[str, str]:
    return _joined(map(_facts_of_report, runner.headings))


def _packages(runner: Runner) -> dict[str, str]:
    return _joined(heading.packages or {} for heading in runner.headings)


def _joined(reports: Iterable[Mapping[str, str]]) -> dict[str, str]:
    values: dict[str, set[str]] = {}
    for facts in reports:
        for what, value in facts.items():
            values.setdefault(what, set()).add(value)
    return {what: " / ".join(sorted(found)) for what, found in values.items()}


def _facts_of_report(heading: Heading) -> dict[str, str]:
    facts: dict[str, str | None] = {}
    if (inventory := heading.inventory) is not None:
        facts |= {name: version for name, version in inventory.versions.items() if name != "driver_cuda"}
        for name, backend in inventory.backends.items():
            if name != "cpu" and backend.devices:
                facts[f"{name} devices"] = str(len(backend.devices))
                facts[f"{name} cards"] = ", ".join(sorted({device.name or "unnamed" for device in backend.devices}))
            facts[f"{name} fault"] = backend.reason if backend.status == "broken" else None
        facts |= inventory.masks
    facts |= {**heading.collective_settings, "commit": heading.commit}
    return {what: value for what, value in facts.items() if value is not None}
