"""Folds run reports into results by runner and backend, one report at a time, so that memory stays small."""

import contextlib
import functools
import gc
import hashlib
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import parse_document, read_bytes
from pytest_hwmatrix._model.ids import Scope
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._report.recorder import OUTCOMES, RAN, SEVERITY
from pytest_hwmatrix._report.run import KIND, SCHEMA, Heading, StoredResult, journal_of, read_heading, recover, upgraded

FAILED, PASSED, SKIPPED = SEVERITY["error"], SEVERITY["passed"], SEVERITY["skipped"]
_RAN = frozenset(SEVERITY[outcome] for outcome in RAN)


class Entry(NamedTuple):
    """What a test gave in one place. Most are alike, and are then one object."""

    severity: int
    reason: str | None
    category: str | None
    where: str | None
    touched: bool | None
    #: An error that no known failure excuses.
    refused: bool
    crashed: bool
    #: The known-failures file has decided it: by a skip, or by failing it for a pass.
    is_listed: bool
    #: Its ranks shared a device.
    is_shared: bool

    @property
    def outcome(self) -> str:
        return OUTCOMES[self.severity]

    @property
    def has_run(self) -> bool:
        return self.severity in _RAN

    @property
    def has_failed(self) -> bool:
        return self.severity >= FAILED

    @property
    def is_idle_pass(self) -> bool:
        return self.severity == PASSED and self.touched is False

    @property
    def sharing(self) -> Json:
        """The field that labels it in any report."""
        return {"shared_device": True} if self.is_shared else {}

    def beats(self, other: "Entry") -> bool:
        """Of two skips, "found 4 of 8" says more than that another runner has no such hardware at all."""
        if self.severity != other.severity:
            return self.severity > other.severity
        if self.is_shared != other.is_shared:
            return other.is_shared
        return (other.category, self.category) == ("absent", "insufficient") or bool(self.touched and not other.touched)


@functools.cache
def _entry(
    outcome: str, reason: str | None, category: str | None, where: str | None, touched: bool | None, *flags: object
) -> Entry:
    if not all(isinstance(text, str | None) for text in (reason, category, where)):
        raise TypeError(reason)
    return Entry(
        SEVERITY[outcome], reason, category, where, None if touched is None else bool(touched), *map(bool, flags)
    )


@dataclass(eq=False)
class Runner:
    """All the reports with one name and one kind of evidence, such as a runner's shards."""

    name: str
    evidence: str
    headings: list[Heading] = field(default_factory=list)
    counts: list[int] = field(default_factory=lambda: [0] * len(OUTCOMES))

    @property
    def is_plan(self) -> bool:
        return self.evidence == "planned"

    @property
    def ran_tests(self) -> bool:
        return self.evidence == "real" and any(self.counts) and any(heading.mode == "run" for heading in self.headings)

    @property
    def incomplete_reason(self) -> str | None:
        return next((each.incomplete_reason or "no reason given" for each in self.headings if not each.complete), None)


@dataclass(eq=False)
class Lane:
    """One runner's results on one backend and architecture."""

    runner: Runner
    backend: str | None
    arch: str | None
    #: The worst of each test.
    entries: dict[str, Entry] = field(default_factory=dict)
    #: The tests that have run, although their worst result is an error.
    also_ran: set[str] = field(default_factory=set)
    #: pytest's own id, of the tests that have failed.
    nodeids: dict[str, str] = field(default_factory=dict)
    #: By test: the other accelerators on which it has allocated memory.
    also_used: dict[str, set[str]] = field(default_factory=dict)

    def has_run(self, test: str) -> bool:
        return test in self.entries and (self.entries[test].has_run or test in self.also_ran)


#: The worst result of a test, and the lane that has it.
Cell = tuple[Entry, Lane]
#: (backend, evidence)
ColumnKey = tuple[str | None, str]


@dataclass
class Column:
    """What is known of one backend, on one kind of evidence."""

    lanes: list[Lane] = field(default_factory=list)
    cells: dict[str, Cell] = field(default_factory=dict)
    ran: set[str] = field(default_factory=set)

    def add(self, lane: Lane) -> None:
        self.lanes.append(lane)
        cells = self.cells
        for test, entry in lane.entries.items():
            worst = cells.get(test)
            if worst is None or (entry is not worst[0] and entry.beats(worst[0])):
                cells[test] = (entry, lane)
        self.ran.update(lane.also_ran, [test for test, entry in lane.entries.items() if entry[0] in _RAN])


class Merged:
    def __init__(self) -> None:
        self.runners: list[Runner] = []
        self._lanes: dict[tuple[Runner, str | None, str | None], Lane] = {}
        self.needs: dict[str, Needs] = {}
        #: The tests whose `needs` say nothing, since they have a backend only by default.
        self.by_default: set[str] = set()
        #: The tests that have needs, and for which some runner had no backend.
        self.unplaced: set[str] = set()
        #: Modules and folders that were skipped whole or could not be collected.
        self.collectors: set[str] = set()
        #: Those of them that a `--collect-only` run could not see into.
        self.unlisted: set[str] = set()
        #: (node id, runner, reason)
        self.smoke_failures: list[tuple[str, Runner, str | None]] = []
        self.duplicates: list[Path] = []

    @property
    def lanes(self) -> list[Lane]:
        return [lane for lane in self._lanes.values() if lane.entries]

    @property
    def scopes(self) -> set[Scope]:
        return {heading.scope for runner in self.runners for heading in runner.headings}

    @functools.cached_property
    def columns(self) -> dict[ColumnKey, Column]:
        """Ask once all reports are in."""
        columns: dict[ColumnKey, Column] = {}
        for lane in self.lanes:
            columns.setdefault((lane.backend, lane.runner.evidence), Column()).add(lane)
        return columns

    def add(self, document: Json) -> None:
        heading = read_heading(document)
        key = (heading.runner, heading.evidence)
        runner = next((each for each in self.runners if (each.name, each.evidence) == key), None)
        if runner is None:
            self.runners.append(runner := Runner(*key))
        runner.headings.append(heading)
        try:
            self._add_results(document["results"], heading, runner)
        except (KeyError, TypeError, IndexError, AttributeError):
            decode(tuple[StoredResult, ...], document["results"], "results")  # to name the field that is wrong
            raise InputError("a result refers to requirements that it does not list") from None

    def _add_results(self, results: list[Json], heading: Heading, runner: Runner) -> None:
        """This loop sets the speed of a merge, so it checks a field only where it keeps one."""
        counts, needs, intern = runner.counts, self.needs, sys.intern
        lanes: dict[str | None, Lane] = {}
        for result in results:
            test, backend, get = intern(result["test"]), result["backend"], result.get
            is_listed = (known := get("known")) is not None and (known == "skip" or get("unexpected_pass", False))
            entry = _entry(
                result["outcome"],
                get("reason"),
                get("category"),
                get("where"),
                get("touched"),
                get("refused", False),
                get("crashed", False),
                is_listed,
                get("shared_device", False),
            )
            counts[entry[0]] += 1
            if get("smoke"):
                if entry.has_failed:
                    self.smoke_failures.append((test, runner, entry.reason))
                continue
            lane = lanes.get(backend) or lanes.setdefault(backend, self._lane(runner, backend, heading))
            earlier = lane.entries.setdefault(test, entry)
            if earlier is not entry:
                lane.entries[test] = entry if entry.beats(earlier) else earlier
                if entry.has_run or earlier.has_run:
                    lane.also_ran.add(test)
            if entry[0] >= FAILED:
                lane.nodeids[test] = str(get("nodeid", test))
            if "also_used" in result:
                lane.also_used.setdefault(test, set()).update(decode(tuple[str, ...], result["also_used"], "also_used"))
            if result.get("collector"):
                self.collectors.add(test)
                if heading.mode == "collect-only":
                    self.unlisted.add(test)
            if backend is None and "requirements" in result:
                self.unplaced.add(test)
            if test not in needs and (index := get("requirements")) is not None:
                needs[test] = heading.requirements[index]
                if get("by_default"):
                    self.by_default.add(test)

    def _lane(self, runner: Runner, backend: str | None, heading: Heading) -> Lane:
        if not isinstance(backend, str | None):
            raise TypeError(backend)
        devices = heading.inventory.backend(backend).devices if heading.inventory and backend else ()
        arch = "/".join(sorted({device.arch for device in devices if device.arch})) or None
        return self._lanes.setdefault((runner, backend, arch), Lane(runner, backend, arch))


def merge_files(paths: Sequence[Path], outputs: Collection[Path] = ()) -> Merged:
    merged = Merged()
    merged.duplicates = read_reports(paths, merged.add, outputs)
    return merged


def read_reports(paths: Sequence[Path], take: Callable[[Json], None], outputs: Collection[Path] = ()) -> list[Path]:
    """A folder stands for the .json files under it, less `outputs`, fleets and diffs. Returns the repeated files."""
    digests, duplicates, taken = set(), [], 0
    with _without_collector():
        for path, named in _report_files(paths, set(map(os.path.realpath, outputs))):
            if not named and os.path.exists(path) and not os.path.isfile(path):  # a pipe would wait for a writer
                raise InputError(f"{path} is not a file. Take it out of the folder.")
            data = read_bytes(path)
            digest = hashlib.sha1(data, usedforsecurity=False).digest()
            if digest in digests:
                duplicates.append(path)
                continue
            digests.add(digest)
            document = parse_document(data, path, KIND, SCHEMA)
            try:
                if document.get("complete") is False:
                    document = recover(journal_of(path), document.get("run_id")) or document
                if named or document.keys().isdisjoint({"never_ran", "newly_failing"}):
                    take(upgraded(document))
                    taken += 1
            except InputError as error:
                raise InputError(f"{path} is not {KIND}: {error}.") from None
            del data, document
    if not taken:
        raise InputError(f"no report was found in {', '.join(map(str, paths))}. Each should be {KIND}.")
    return duplicates


def _report_files(paths: Sequence[Path], outputs: Collection[str]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was named itself."""
    for path in paths:
        if os.path.isdir(path):
            for file in sorted(path.rglob("*.json")):
                if not os.path.isdir(file) and os.path.realpath(file) not in outputs:
                    yield file, False
        else:
            yield path, True


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """JSON has no cycles, and collecting would scan the growing matrix over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
