"""Brings a known-failures file up to date with run reports. Only the lines that have to change are touched."""

import bisect
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.ids import write_id
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._report.recorder import FAILURES, SMOKE_PREFIX, STRICT_PASS, Outcome, tells_of_crash
from pytest_hwmatrix._report.run import read_heading, situation_of
from pytest_hwmatrix._select.conditions import SIMULATED, Section, Situation, parse_section
from pytest_hwmatrix._select.known import KINDS_FOR_A_CRASH, STRICT_KINDS, KnownEntry, KnownFile, KnownIndex

_PREFACE = [
    "# Known failures, for `pytest --hw-known`. `hwmatrix known` adds and removes entries, and keeps comments.",
    "# Under a [condition], each line is fail, flaky, crash or skip, and a test. * stands for any text.",
]
_SILENT = ("deselected", "unknown")
#: Where one test needs several kinds, the later one covers the earlier.
_STRENGTH = ("", "fail", "flaky", "crash")
State = Literal["passed", "fail", "crash", "flaky", "as expected", "deselected", "unknown"]


@dataclass(kw_only=True)
class _ReportedResult:
    nodeid: str
    test: str
    backend: str | None
    outcome: Outcome
    reason: str | None = None
    known: str | None = None
    collector: bool = False
    refused: bool = False
    context_lost: bool = False
    only_teardown: bool = False


class Sighting(NamedTuple):
    test: str
    nodeid: str
    situation: Situation
    #: Of a failure: the kind of entry that would cover it.
    state: State
    #: Its run was given single tests, so it can't speak for all that a wildcard covers.
    is_narrowed: bool


def sightings_in(document: Json) -> list[Sighting]:
    """Raises `InputError`. Skips are left out, as they say nothing."""
    heading, situations, found = read_heading(document), {}, []
    if heading.mode != "run":
        return []
    for result in decode(tuple[_ReportedResult, ...], document["results"], "results"):
        backend = result.backend or "cpu"
        if backend not in situations:
            situations[backend] = situation_of(heading, backend)
        if not (result.collector or result.nodeid.startswith(SMOKE_PREFIX)) and (state := _state_of(result)):
            found.append(Sighting(result.test, result.nodeid, situations[backend], state, heading.narrowed))
    return found


def _state_of(result: _ReportedResult) -> State | None:
    reason = result.reason or ""
    if result.outcome in ("passed", "xpassed") or (result.known and reason.startswith(STRICT_PASS)):
        return "passed"
    if result.outcome == "xfailed" or (result.outcome == "skipped" and reason.startswith("xfailed in ")):
        return "as expected"
    if result.outcome == "skipped":
        return None
    if result.outcome == "deselected":
        return "deselected"
    if result.outcome not in FAILURES or result.refused:
        return "unknown"
    if result.only_teardown or reason.startswith(STRICT_PASS):  # its body passes, so a strict entry can't hold
        return "flaky"
    return "crash" if result.context_lost or tells_of_crash(reason) else "fail"


class Update(NamedTuple):
    lines: list[str]
    added: list[str]
    removed: list[KnownEntry]
    #: Entries that stay, although some of their tests pass.
    too_wide: list[KnownEntry]


def update(file: KnownFile, sightings: Sequence[Sighting]) -> Update:
    entries = file.entries({name for each in sightings for name in (each.test, each.nodeid)})
    index = KnownIndex(entries)
    sightings = _without_other_shards(sightings)
    matches = [index.matching(each.test, each.nodeid, each.situation) for each in sightings]
    removed, too_wide = _settled(sightings, matches)
    editor, added = _Editor(file, entries), []
    for entry in removed:
        editor.remove(entry)
    for (test, heading), (kind, beaten) in sorted(_new_entries(sightings, matches).items()):
        editor.add(heading, kind, test, beaten)
        added.append(f"[{heading}] {kind} {test}")
    return Update(editor.lines(), added, removed, too_wide)


def _without_other_shards(sightings: Sequence[Sighting]) -> list[Sighting]:
    """A test that one shard has left out may have been run by another, on the same hardware or the same runner."""

    def hardware_of(each: Sighting) -> object:
        return each.nodeid, each.situation.backend, each.situation.archs[:1], each.situation.is_simulated

    answered_by: dict[object, set[str]] = {}
    for each in sightings:
        if each.state not in _SILENT:
            answered_by.setdefault(hardware_of(each), set()).add(each.situation.runner)

    def is_answered(silent: Sighting) -> bool:
        runners = answered_by.get(hardware_of(silent), ())
        return bool(runners) if silent.state == "deselected" else silent.situation.runner in runners

    return [each for each in sightings if each.state not in _SILENT or not is_answered(each)]


def _settled(
    sightings: Sequence[Sighting], matches: list[list[KnownEntry]]
) -> tuple[list[KnownEntry], list[KnownEntry]]:
    """(those to remove, those that are too wide). It takes the former out of `matches`."""
    removed: set[KnownEntry] = set()
    while True:
        states: dict[KnownEntry, set[State]] = {}
        for sighting, found in zip(sightings, matches, strict=True):
            while found and found[-1] in removed:
                found.pop()
            if found and found[-1].kind in STRICT_KINDS and _may_change(found[-1].section, sighting):
                seen = states.setdefault(found[-1], set())
                seen.add(sighting.state)
                if sighting.is_narrowed and found[-1].id.is_pattern:
                    seen.add("unknown")
        # An entry that goes may uncover an earlier one.
        if not (fixed := {entry for entry, seen in states.items() if seen == {"passed"}}):
            too_wide = [entry for entry, seen in states.items() if "passed" in seen and seen - {"passed", *_SILENT}]
            return sorted(removed), sorted(too_wide)
        removed |= fixed


def _may_change(section: Section, sighting: Sighting) -> bool:
    return SIMULATED in section or not sighting.situation.is_simulated


def _new_entries(
    sightings: Sequence[Sighting], matches: list[list[KnownEntry]]
) -> dict[tuple[str, str], tuple[str, KnownEntry | None]]:
    """By (test, heading): the kind, and the entry that it has to win against."""
    passes: dict[tuple[str, str, bool], set[tuple[str, str]]] = {}
    for each in sightings:
        if each.state == "passed":
            hardware = (each.test, each.situation.backend, each.situation.is_simulated)
            passes.setdefault(hardware, set()).add((each.situation.runner, each.nodeid))
    new: dict[tuple[str, str], tuple[str, KnownEntry | None]] = {}
    for (test, nodeid, situation, state, _), found in zip(sightings, matches, strict=True):
        covering = found[-1] if found else None
        is_covered = covering is not None and (state != "crash" or covering.kind in KINDS_FOR_A_CRASH)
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
    def __init__(self, file: KnownFile, entries: Sequence[KnownEntry]) -> None:
        has_text = any(line.strip() for line in file.lines)
        lines = file.lines[:-1] if file.lines[-1] == "" else file.lines
        #: What stands in place of each line, and so after it.
        self._blocks = [[line] for line in lines] if has_text else [_PREFACE]
        self._last_heading = {section: line for line, section in file.headings.items()}
        #: For each heading's line: its entries. A new one goes where their order puts it.
        self._entries_under: dict[int, list[KnownEntry]] = {line: [] for line in file.headings}
        starts = list(file.headings)
        for entry in entries:
            if position := bisect.bisect(starts, entry.line):
                self._entries_under[starts[position - 1]].append(entry)
        self._sections: dict[str, Section] = {}
        self._new_sections: dict[str, list[str]] = {}

    def remove(self, entry: KnownEntry) -> None:
        self._blocks[entry.line - 1] = [entry.id.comment] if entry.id.comment else []

    def add(self, heading: str, kind: str, test: str, beaten: KnownEntry | None) -> None:
        """Call it in the order of the tests."""
        # In a later run that does not collect this test, these would read as a wildcard or a comment.
        text = f"{kind:<6} {json.dumps(test) if '*' in test or '#' in test else write_id(test)}"
        section = self._sections.get(heading) or self._sections.setdefault(heading, parse_section(heading, None))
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
