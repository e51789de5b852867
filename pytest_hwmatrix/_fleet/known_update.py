"""Brings a known-failures file up to date with run reports. Only the lines that have to change are touched."""

import bisect
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Literal, NamedTuple

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.ids import Scope, write_id
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._report.recorder import FAILURES
from pytest_hwmatrix._report.run import StoredResult, read_heading, situation_of
from pytest_hwmatrix._select import known_file
from pytest_hwmatrix._select.known_file import KnownEntry

PREFACE = [
    "# Known failures, for `pytest --hw-known`. `hwmatrix known` adds and removes entries, and keeps comments.",
    "# Under a [condition], each line is fail, flaky, crash or skip, and a test. * stands for any text.",
]
#: These states say nothing of whether a test passes.
_SILENT = ("deselected", "skipped", "unknown")
#: Where one test needs several kinds, the later one covers the earlier.
_STRENGTH = ("fail", "flaky", "crash")
State = Literal["passed", "fail", "crash", "flaky", "as expected", "deselected", "skipped", "unknown"]


class Observation(NamedTuple):
    """What one run has shown of one test."""

    test: str
    nodeid: str
    situation: known_file.Situation
    #: For a failure, this is the kind of entry that would cover it.
    state: State
    #: The scope of its run.
    scope: Scope


def observations_in(document: Json) -> list[Observation]:
    """List what a run's report shows of its tests. Raises `InputError`."""
    heading = read_heading(document)
    if heading.mode != "run":
        return []
    situations: dict[str, known_file.Situation] = {}
    observations = []
    for result in decode(tuple[StoredResult, ...], document["results"], "results"):
        if result.collector or result.smoke:
            continue
        backend = result.backend or "cpu"
        if backend not in situations:
            situations[backend] = situation_of(heading, backend)
        nodeid = result.nodeid or result.test
        observations.append(Observation(result.test, nodeid, situations[backend], _state_of(result), heading.scope))
    return observations


def _state_of(result: StoredResult) -> State:
    if result.outcome in ("passed", "xpassed") or (result.known and result.unexpected_pass):
        return "passed"
    if result.outcome == "xfailed" or result.xfailed_early:
        return "as expected"
    if result.outcome in ("skipped", "deselected"):
        return "skipped" if result.outcome == "skipped" else "deselected"
    if result.outcome not in FAILURES or result.refused:
        return "unknown"
    if result.only_teardown or result.unexpected_pass:  # its body passes, so a strict entry can't hold
        return "flaky"
    return "crash" if result.context_lost or result.crashed else "fail"


class Update(NamedTuple):
    """The new lines of a known-failures file, and what has changed in it."""

    lines: list[str]
    added: list[str]
    removed: list[KnownEntry]
    #: Entries that stay, although some of their tests pass.
    too_wide: list[KnownEntry]
    #: Entries that stay, since the reports have no result for some of their tests.
    unproven: list[KnownEntry]


class _NewEntry(NamedTuple):
    """An entry that the file lacks."""

    kind: str
    #: The present entry that it has to win against, since that does not cover the failure.
    overridden: KnownEntry | None


class _Pass(NamedTuple):
    """A case that has passed, and its runner."""

    runner: str
    nodeid: str


def update(file: known_file.KnownFile, observations: Sequence[Observation]) -> Update:
    """Remove the entries whose tests all pass, and add entries for the failures that none covers."""
    known_ids = {name for observation in observations for name in (observation.test, observation.nodeid)}
    entries = file.entries(known_ids)
    index = known_file.KnownIndex(entries)
    observations = _without_other_shards(observations)
    # Each observation has a list of the entries that match it, of which the last one wins.
    matches = [index.matching(test, nodeid, situation) for test, nodeid, situation, _, _ in observations]
    removed = _remove_fixed(observations, matches)

    states = _states_by_entry(observations, matches)
    passing = {entry for entry, seen in states.items() if "passed" in seen}
    too_wide = {entry for entry in passing if states[entry] - {"passed", *_SILENT}}

    editor = _Editor(file, entries)
    for entry in removed:
        editor.remove(entry)
    added = []
    for (test, heading), new in sorted(_new_entries(observations, matches).items()):
        editor.add(heading, new.kind, test, new.overridden)
        added.append(f"[{heading}] {new.kind} {test}")
    return Update(editor.lines(), added, removed, sorted(too_wide), sorted(passing - too_wide))


def _test_on_backend(observation: Observation) -> Hashable:
    """Return a key that is the same for a test on all runners with the same backend."""
    return observation.test, observation.situation.backend, observation.situation.is_simulated


def _case_on_hardware(observation: Observation) -> Hashable:
    """Return a key that is the same for a case on all runners with the same architecture."""
    situation = observation.situation
    return observation.nodeid, situation.backend, situation.archs[:1], situation.is_simulated


def _without_other_shards(observations: Sequence[Observation]) -> list[Observation]:
    """Drop the observations without a result for which another report has one.

    A test that one shard has left out may have been run by another, on the same hardware or the same runner.
    """
    answered_by: dict[Hashable, set[str]] = {}
    answered: set[Hashable] = set()
    for observation in observations:
        if observation.state not in _SILENT:
            answered_by.setdefault(_case_on_hardware(observation), set()).add(observation.situation.runner)
            answered.add(_test_on_backend(observation))

    def is_answered_elsewhere(observation: Observation) -> bool:
        if observation.state not in _SILENT:
            return False
        if observation.state == "skipped":  # as on every runner that lacks the hardware
            return _test_on_backend(observation) in answered
        runners = answered_by.get(_case_on_hardware(observation), ())
        if observation.state == "deselected":
            return bool(runners)
        return observation.situation.runner in runners

    return [observation for observation in observations if not is_answered_elsewhere(observation)]


def _remove_fixed(observations: Sequence[Observation], matches: list[list[KnownEntry]]) -> list[KnownEntry]:
    """Take the entries whose tests all pass out of `matches`, and return them.

    It takes several rounds, since an entry that goes may uncover an earlier one.
    """
    removed: set[KnownEntry] = set()
    while True:
        states = _states_by_entry(observations, matches)
        fixed = {entry for entry, seen in states.items() if seen == {"passed"}}
        if not fixed:
            return sorted(removed)
        removed |= fixed
        for entries in matches:
            while entries and entries[-1] in removed:
                entries.pop()


def _states_by_entry(
    observations: Sequence[Observation], matches: list[list[KnownEntry]]
) -> dict[KnownEntry, set[State]]:
    """Gather, for each strict entry, the states of the tests for which it wins."""
    states: dict[KnownEntry, set[State]] = {}
    # Scopes are told apart by identity, since a large one is slow to hash.
    scopes: dict[KnownEntry, dict[int, Scope]] = {}
    for observation, entries in zip(observations, matches, strict=True):
        if not entries:
            continue
        winner = entries[-1]
        if winner.kind in known_file.STRICT_KINDS and _may_change(winner.section, observation):
            states.setdefault(winner, set()).add(observation.state)
            scopes.setdefault(winner, {})[id(observation.scope)] = observation.scope
    for entry, seen in states.items():
        # A pattern may also stand for tests that no report lists.
        if entry.id.is_pattern and not any(scope.covers(entry.id) for scope in scopes[entry].values()):
            seen.add("unknown")
    return states


def _may_change(section: known_file.Section, observation: Observation) -> bool:
    """Return whether an observation counts for a section. A simulation counts only for one that names it."""
    return known_file.SIMULATED in section or not observation.situation.is_simulated


def _new_entries(
    observations: Sequence[Observation], matches: list[list[KnownEntry]]
) -> dict[tuple[str, str], _NewEntry]:
    """Return the entries for the failures that the file does not cover, by test and heading."""
    passes: dict[Hashable, set[_Pass]] = {}
    for observation in observations:
        if observation.state == "passed":
            passed = _Pass(observation.situation.runner, observation.nodeid)
            passes.setdefault(_test_on_backend(observation), set()).add(passed)
    new: dict[tuple[str, str], _NewEntry] = {}
    for observation, entries in zip(observations, matches, strict=True):
        if observation.state not in _STRENGTH:
            continue
        winner = entries[-1] if entries else None
        if winner is not None and (observation.state != "crash" or winner.kind in known_file.KINDS_FOR_A_CRASH):
            continue
        heading, kind, test = _wording(observation, passes.get(_test_on_backend(observation), ()))
        earlier = new.get((test, heading))
        if earlier is None or _STRENGTH.index(kind) > _STRENGTH.index(earlier.kind):
            new[test, heading] = _NewEntry(kind, winner)
    return new


def _wording(failure: Observation, passes: Collection[_Pass]) -> tuple[str, str, str]:
    """Return the heading, the kind and the id of an entry for a failure, given its test's passes on that backend.

    An entry for the whole backend would fail the run wherever the test passes. So it is narrowed to the case or to
    the runner, or else it is made flaky.
    """
    situation = failure.situation
    heading = f"{situation.backend}, simulated" if situation.is_simulated else situation.backend
    if not passes:
        return heading, failure.state, failure.test
    if all(passed.nodeid != failure.nodeid for passed in passes):  # such as the case for another card
        return heading, failure.state, failure.nodeid
    name_fits_a_heading = re.fullmatch(r"[^],]{1,200}", situation.runner)
    if name_fits_a_heading and _Pass(situation.runner, failure.nodeid) not in passes:
        return f"{heading}, runner={printable(situation.runner)}", failure.state, failure.test
    kind = "flaky" if failure.state == "fail" else failure.state
    return heading, kind, failure.test


class _Editor:
    """The lines of a known-failures file, to which entries are added and from which they are removed."""

    def __init__(self, file: known_file.KnownFile, entries: Sequence[KnownEntry]) -> None:
        """Note where the file's headings and entries are. A file without any text gets the preface."""
        has_text = any(line.strip() for line in file.lines)
        lines = file.lines[:-1] if file.lines[-1] == "" else file.lines
        #: Each original line is a block of lines, so that its number still finds it after any edit.
        self._blocks = [[line] for line in lines] if has_text else [PREFACE]
        self._last_heading = {section: line for line, section in file.headings.items()}
        #: For each heading's line: its entries. A new one goes where their order puts it.
        self._entries_under: dict[int, list[KnownEntry]] = {line: [] for line in file.headings}
        starts = list(file.headings)
        for entry in entries:
            position = bisect.bisect(starts, entry.line)
            if position:
                self._entries_under[starts[position - 1]].append(entry)
        self._sections: dict[str, known_file.Section] = {}
        self._new_sections: dict[str, list[str]] = {}

    def remove(self, entry: KnownEntry) -> None:
        self._blocks[entry.line - 1] = [entry.id.comment] if entry.id.comment else []

    def add(self, heading: str, kind: str, test: str, overridden: KnownEntry | None) -> None:
        """Add an entry under its heading, and after `overridden` or in its place. Call it in the order of the tests."""
        text = f"{kind:<6} {write_id(test)}"
        if heading not in self._sections:
            self._sections[heading] = known_file.parse_section(heading, None)
        section = self._sections[heading]
        if overridden and overridden.section == section and overridden.id.test == test and not overridden.id.is_pattern:
            self._blocks[overridden.line - 1][0] = f"{text}  {overridden.id.comment}".rstrip()
            return
        line = self._line_to_follow(section, test)
        if line and (overridden is None or overridden.line <= line):
            self._blocks[line - 1].append(text)
        else:
            self._new_sections.setdefault(heading, []).append(text)

    def _line_to_follow(self, section: known_file.Section, test: str) -> int:
        """Return the line after which the test belongs in its section, or 0 if the file has no such section."""
        heading_line = self._last_heading.get(section, 0)
        neighbours = self._entries_under.get(heading_line, [])
        position = bisect.bisect(neighbours, test, key=lambda entry: entry.id.test)
        return neighbours[position - 1].line if position else heading_line

    def lines(self) -> list[str]:
        lines = [line for block in self._blocks for line in block]
        for heading, entries in sorted(self._new_sections.items()):
            if lines and lines[-1].strip():
                lines.append("")
            lines += [f"[{heading}]", *entries]
        return lines
