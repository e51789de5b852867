"""The heading of a section in the known-failures file: where its entries apply."""

import re
from collections.abc import Collection, Container, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model.backends import check_name
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import read_list
from pytest_hwmatrix._model.ids import IdIndex, WrittenId, content_of, lines_of, read_id
from pytest_hwmatrix._model.words import one_line
from pytest_hwmatrix._select import patterns
from pytest_hwmatrix._vendors.lookup import vendor_of

_VERSIONED = ("torch", "driver", "nccl")
_TERM = re.compile(r"(\w+) ?(.*)")
KINDS = ("fail", "flaky", "crash", "skip")
#: A test of these kinds must not pass.
STRICT_KINDS = ("fail", "crash")
#: Only these excuse a test that takes its process down.
KINDS_FOR_A_CRASH = ("crash", "skip")
_HEADING = re.compile(r"\[(.*?)\]\s*(?:#.*)?")
_LONGEST_HEADING = 1000
_ENTRY_FORM = "An entry is 'KIND TEST', as in 'fail tests/test_a.py::test_b', and KIND is fail, flaky, crash or skip."
_HEADING_FORM = "A heading is like [npu], [cuda>=9.0, torch<2.9], [rocm:gfx94*, runner=NAME], [npu, simulated] or [*]."


class Situation(NamedTuple):
    """Where a test runs."""

    backend: str
    #: Of the devices that it may be on. A term holds if it does for all.
    archs: tuple[str | None, ...]
    versions: Mapping[str, str | None]
    runner: str
    is_simulated: bool


class Requirement(NamedTuple):
    #: A backend, one of `_VERSIONED`, "runner" or "simulated".
    subject: str
    pattern: str = ""

    def holds(self, situation: Situation) -> bool:
        if self.subject == "simulated":
            return situation.is_simulated
        if self.subject == "runner":
            return _plain(situation.runner) == self.pattern
        if self.subject in _VERSIONED:
            version = patterns.release_of(situation.versions.get(self.subject))
            return version is not None and patterns.matches(version, self.pattern)
        if self.subject != situation.backend:
            return False
        if not self.pattern:
            return True
        return bool(situation.archs) and all(
            arch is not None and patterns.matches(arch, self.pattern) for arch in situation.archs
        )


Section = frozenset[Requirement]
SIMULATED = Requirement("simulated")


def parse_section(text: str, known_backends: Collection[str] | None) -> Section:
    """`text` is what the brackets hold. Without `known_backends`, any name may be one. Raises `InputError`."""
    # The comma in "torch>=2.6,<2.9" does not end a term.
    terms = [term.strip() for term in re.split(r",(?! ?[<>=!~])", _plain(text))]
    section = frozenset(_parse_term(term, known_backends) for term in terms if term not in ("*", "default"))
    backends = sorted({term.subject for term in section} - {*_VERSIONED, "runner", "simulated"})
    if len(backends) > 1:
        raise InputError(
            f"all terms must hold, and no test is on both {backends[0]} and {backends[1]}. Give each a section."
        )
    return section


def _plain(text: str) -> str:
    return " ".join(text.lower().split())


def _parse_term(term: str, known_backends: Collection[str] | None) -> Requirement:
    subject, rest = match.groups() if (match := _TERM.fullmatch(term)) else ("", "")
    if subject == "runner" and rest.startswith("=") and rest.strip("= "):
        return Requirement(subject, rest.lstrip("= "))
    if subject in _VERSIONED:
        return Requirement(subject, patterns.check_specifier(rest))
    if subject == "simulated" and not rest:
        return SIMULATED
    if subject in ("", "runner", "simulated") or not patterns.is_arch_suffix(rest):
        raise InputError(f"{term!r} is no condition.")
    if known_backends is not None:
        check_name(subject, known_backends)
    pattern = patterns.read_arch_suffix(rest)
    if pattern and (mistake := vendor_of(subject).arch_mistake(pattern, patterns.is_specifier(pattern))):
        raise InputError(mistake)
    return Requirement(subject, pattern)


class KnownEntry(NamedTuple):
    line: int
    kind: str
    id: WrittenId
    section: Section


class KnownFile:
    def __init__(self, text: str, name: str, known_backends: Collection[str] | None) -> None:
        """Raises `InputError` for the first bad line."""
        self.lines = lines_of(text)
        #: By line number. Entries above the first heading apply everywhere.
        self.headings: dict[int, Section] = {}
        self._unread: list[tuple[int, str, str, Section]] = []
        section: Section = frozenset()
        for number, content in enumerate(map(content_of, self.lines), start=1):
            try:
                if content.startswith("["):
                    section = self.headings[number] = _read_heading(content, known_backends)
                elif content:
                    self._unread.append((number, *_read_entry(content), section))
            except InputError as error:
                form = _HEADING_FORM if content.startswith("[") else _ENTRY_FORM
                raise InputError(f"{name}, line {number}: {error} {form}") from None

    @classmethod
    def read(cls, path: Path, known_backends: Collection[str] | None) -> "KnownFile":
        if not path.exists():
            raise InputError(f"{path} does not exist. `hwmatrix known {path} REPORT` makes it from a run's report.")
        return cls(read_list(path), str(path), known_backends)

    def entries(self, known_ids: Container[str]) -> list[KnownEntry]:
        return [KnownEntry(line, kind, read_id(text, known_ids), section) for line, kind, text, section in self._unread]


def _read_heading(content: str, known_backends: Collection[str] | None) -> Section:
    if (heading := _HEADING.fullmatch(content[:_LONGEST_HEADING])) is None:
        raise InputError(f"{one_line(content, 80)!r} should end with its ].")
    return parse_section(heading[1], known_backends)


def _read_entry(content: str) -> tuple[str, str]:
    kind, *test = content.split(maxsplit=1)
    if kind.lower() not in KINDS:
        raise InputError(f"{one_line(kind, 80)!r} is no kind.")
    if not test or test[0].startswith("#"):
        raise InputError("it names no test.")
    return kind.lower(), test[0]


class KnownIndex:
    def __init__(self, entries: Iterable[KnownEntry]) -> None:
        self._ids = IdIndex((entry.id, entry) for entry in entries)
        self._holds: dict[tuple[Section, int], tuple[bool, Situation]] = {}

    def matching(self, test: str, nodeid: str, situation: Situation) -> list[KnownEntry]:
        """In the file's order, so the last one wins. An id may also be pasted from pytest, with its backend."""
        found = self._ids.find(test) + (self._ids.find(nodeid) if nodeid != test else [])
        return sorted({entry for entry in found if self.holds(entry.section, situation)}) if found else []

    def holds(self, section: Section, situation: Situation) -> bool:
        """Remembered by the situation's identity, so callers should share those."""
        key = (section, id(situation))
        if key not in self._holds:
            self._holds[key] = (all(term.holds(situation) for term in section), situation)
        return self._holds[key][0]
