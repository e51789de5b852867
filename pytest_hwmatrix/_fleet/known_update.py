"""Brings a known-failures file up to date with run reports. Only the lines that have to change are touched."""

import bisect
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.ids import Scope, write_id
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._report.recorder import FAILURES
from pytest_hwmatrix._report.run import StoredResult, read_heading, situation_of
from pytest_hwmatrix._select import known_file

PREFACE = [
    "# Known failures, for `pytest --hw-known`. `hwmatrix known` adds and removes entries, and keeps comments.",
    "# Under a [condition], each line is fail, flaky, crash or skip, and a test. * stands for any text.",
]
_SILENT = ("deselected", "skipped", "unknown")
#: Where one test needs several kinds, the later one covers the earlier.
_STRENGTH = ("", "fail", "flaky", "crash")
State = Literal["passed", "fail", "crash", "flaky", "as expected", "deselected", "skipped", "unknown"]


class Observation(NamedTuple):
    test: str
    nodeid: str
    situation: known_file.Situation
    #: Of a failure: the kind of entry that would cover it.
    state: State
    #: Of its run.
    scope: Scope


def observations_in(document: Json) -> list[Observation]:
    """Raises `InputError`."""
    heading, situations, found = read_heading(document), {}, []
    if heading.mode != "run":
        return []
    for result in decode(tuple[StoredResult, ...], document["results"], "results"):
        backend = result.backend or "cpu"
        if backend not in situations:
            situations[backend] = situation_of(heading, backend)
        if not (result.collector or result.smoke):
            found.append(
                Observation(
                    result.test, result.nodeid or result.test, situations[backend], _state_of(result), heading.scope
                )
            )
    return found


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
    lines: list[str]
    added: list[str]
    removed: list[known_file.KnownEntry]
    #: Entries that stay, although some of their tests pass.
    too_wide: list[known_file.KnownEntry]
    #: Entries that stay, since the reports have no result for some of their tests.
    unproven: list[known_file.KnownEntry]


def update(file: known_file.KnownFile, observations: Sequence[Observation]) -> Update:
    entries = file.entries({name for each in observations for name in (each.test, each.nodeid)})
    index = known_file.KnownIndex(entries)
    observations = _without_other_shards(observations)
    matches = [index.matching(each.test, each.nodeid, each.situation) for each in observations]
    removed, too_wide, unproven = _settled(observations, matches)
    editor, added = _Editor(file, entries), []
    for entry in removed:
        editor.remove(entry)
    for (test, heading), (kind, beaten) in sorted(_new_entries(observations, matches).items()):
        editor.add(heading, kind, test, beaten)
        added.append(f"[{heading}] {kind} {test}")
    return Update(editor.lines(), added, removed, too_wide, unproven)


def _without_other_shards(observations: Sequence[Observation]) -> list[Observation]:
    """A test that one shard has left out may have been run by another, on the same hardware or the same runner."""

    def hardware_of(each: Observation) -> object:
        return each.nodeid, each.situation.backend, each.situation.archs[:1], each.situation.is_simulated

    answered_by: dict[object, set[str]] = {}
    answered: set[tuple[str, str, bool]] = set()
    for each in observations:
        if each.state not in _SILENT:
            answered_by.setdefault(hardware_of(each), set()).add(each.situation.runner)
            answered.add((each.test, each.situation.backend, each.situation.is_simulated))

    def is_answered(silent: Observation) -> bool:
        if silent.state == "skipped":  # as on every runner that lacks the hardware
            return (silent.test, silent.situation.backend, silent.situation.is_simulated) in answered
        runners = answered_by.get(hardware_of(silent), ())
        return bool(runners) if silent.state == "deselected" else silent.situation.runner in runners

    return [each for each in observations if each.state not in _SILENT or not is_answered(each)]


def _settled(
    observations: Sequence[Observation], matches: list[list[known_file.KnownEntry]]
) -> tuple[list[known_file.KnownEntry], list[known_file.KnownEntry], list[known_file.KnownEntry]]:
    """(those to remove, those that are too wide, those that are unproven). It takes the first out of `matches`."""
    removed: set[known_file.KnownEntry] = set()
    while True:
        states: dict[known_file.KnownEntry, set[State]] = {}
        scopes: dict[known_file.KnownEntry, dict[int, Scope]] = {}
        for observation, found in zip(observations, matches, strict=True):
            while found and found[-1] in removed:
                found.pop()
            if found and found[-1].kind in known_file.STRICT_KINDS and _may_change(found[-1].section, observation):
                states.setdefault(found[-1], set()).add(observation.state)
                scopes.setdefault(found[-1], {})[id(observation.scope)] = observation.scope
        for entry, seen in states.items():
            if entry.id.is_pattern and not any(scope.covers(entry.id) for scope in scopes[entry].values()):
                seen.add("unknown")
        # An entry that goes may uncover an earlier one.
        if not (fixed := {entry for entry, seen in states.items() if seen == {"passed"}}):
            passing = {entry for entry, seen in states.items() if "passed" in seen}
            too_wide = {entry for entry in passing if states[entry] - {"passed", *_SILENT}}
            return sorted(removed), sorted(too_wide), sorted(passing - too_wide)
        removed |= fixed


def _may_change(section: known_file.Section, observation: Observation) -> bool:
    return known_file.SIMULATED in section or not observation.situation.is_simulated


def _new_entries(
    observations: Sequence[Observation], matches: list[list[known_file.KnownEntry]]
) -> dict[tuple[str, str], tuple[str, known_file.KnownEntry | None]]:
    """By (test, heading): the kind, and the entry that it has to win against."""
    passes: dict[tuple[str, str, bool], set[tuple[str, str]]] = {}
    for each in observations:
        if each.state == "passed":
            hardware = (each.test, each.situation.backend, each.situation.is_simulated)
            passes.setdefault(hardware, set()).add((each.situation.runner, each.nodeid))
    new: dict[tuple[str, str], tuple[str, known_file.KnownEntry | None]] = {}
    for (test, nodeid, situation, state, _), found in zip(observations, matches, strict=True):
        covering = found[-1] if found else None
        is_covered = covering is not None and (state != "crash" or covering.kind in known_file.KINDS_FOR_A_CRASH)
        if state not in ("fail", "crash", "flaky") or is_covered:
            continue
        terms = [situation.backend, *(["simulated"] if situation.is_simulated else [])]
        # An entry for the whole backend would fail the run wherever the test passes.
        passing = passes.get((test, situation.backend, situation.is_simulated), set())
        if passing and all(nodeid != other for _, other in passing):  # such as the case for another card
            test = nodeid
        elif passing and (situation.runner, nodeid) not in passing and re.fullmatch(r"[^],]{1,200}", situation.runner):
            terms.append(f"runner={printable(situation.runner)}")
        elif passing and state == "fail":
            state = "flaky"
        key = (test, ", ".join(terms))
        if _STRENGTH.index(state) > _STRENGTH.index(new.get(key, ("",))[0]):
            new[key] = (state, covering)
    return new


class _Editor:
    def __init__(self, file: known_file.KnownFile, entries: Sequence[known_file.KnownEntry]) -> None:
        has_text = any(line.strip() for line in file.lines)
        lines = file.lines[:-1] if file.lines[-1] == "" else file.lines
        #: What stands in place of each line, and so after it.
        self._blocks = [[line] for line in lines] if has_text else [PREFACE]
        self._last_heading = {section: line for line, section in file.headings.items()}
        #: For each heading's line: its entries. A new one goes where their order puts it.
        self._entries_under: dict[int, list[known_file.KnownEntry]] = {line: [] for line in file.headings}
        starts = list(file.headings)
        for entry in entries:
            if position := bisect.bisect(starts, entry.line):
                self._entries_under[starts[position - 1]].append(entry)
        self._sections: dict[str, known_file.Section] = {}
        self._new_sections: dict[str, list[str]] = {}

    def remove(self, entry: known_file.KnownEntry) -> None:
        self._blocks[entry.line - 1] = [entry.id.comment] if entry.id.comment else []

    def add(self, heading: str, kind: str, test: str, beaten: known_file.KnownEntry | None) -> None:
        """Call it in the order of the tests."""
        text = f"{kind:<6} {write_id(test)}"
        section = self._sections.get(heading) or self._sections.setdefault(
            heading, known_file.parse_section(heading, None)
        )
        if beaten is not None and (beaten.section, beaten.id.test, beaten.id.is_pattern) == (section, test, False):
            self._blocks[beaten.line - 1][0] = f"{text}  {beaten.id.comment}".rstrip()
            return
        line = self._last_heading.get(section, 0)
        neighbours = self._entries_under.get(line, [])
        if position := bisect.bisect(neighbours, test, key=lambda entry: entry.id.test):
            line = neighbours[position - 1].line
        if line and (beaten is None or beaten.line <= line):
            self._blocks[line - 1].append(text)
        else:
            self._new_sections.setdefault(heading, []).append(text)

    def lines(self) -> list[str]:
        lines = [line for block in self._blocks for line in block]
        for heading, entries in sorted(self._new_sections.items()):
            if lines and lines[-1].strip():
                lines.append("")
            lines += [f"[{heading}]", *entries]
        return lines
