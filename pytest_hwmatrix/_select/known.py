"""The known-failures file, and which of its entries applies to a test. People edit it."""

import re
from collections.abc import Collection, Container, Iterable
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model.documents import read_text
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.ids import IdIndex, WrittenId, content_of, lines_of, read_id
from pytest_hwmatrix._model.words import one_line
from pytest_hwmatrix._select.conditions import Section, Situation, parse_section

KINDS = ("fail", "flaky", "crash", "skip")
#: A test of these kinds must not pass.
STRICT_KINDS = ("fail", "crash")
#: Only these excuse a test that takes its process down.
KINDS_FOR_A_CRASH = ("crash", "skip")
_HEADING = re.compile(r"\[(.*?)\]\s*(?:#.*)?")
_LONGEST_HEADING = 1000
_ENTRY_FORM = "An entry is 'KIND TEST', as in 'fail tests/test_a.py::test_b', and KIND is fail, flaky, crash or skip."
_HEADING_FORM = "A heading is like [npu], [cuda>=9.0, torch<2.9], [rocm:gfx94*, runner=NAME], [npu, simulated] or [*]."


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
        return cls(read_text(path), str(path), known_backends)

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
