"""The allow file: tests that are known not to run, one per line. People edit it."""

import fnmatch
import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.documents import read_text

_GAP = re.compile(r"gap\s+(\w+)\s+(\S.*)")
_COMMENT = re.compile(r"\s+#")
_HEADING = """\
# Tests that `hwmatrix merge --allow` accepts. Remove a line once its test runs.
#   TEST               may run nowhere
#   gap BACKEND TEST   may never run on that backend
# In TEST, * stands for any text. # starts a comment.
"""


@dataclass
class _Entry:
    line: int
    #: With its comment, until `AllowList.resolve` knows where the id ends.
    test: str
    backend: str | None
    used: bool = False


class AllowList:
    def __init__(self, text: str = "") -> None:
        self._lines = re.split(r"\r\n|\r|\n", text)
        self._entries = []
        for number, line in enumerate(self._lines, start=1):
            # Files that were joined have a byte-order mark in the middle.
            if (content := line.replace("\ufeff", "").strip()) and not content.startswith("#"):
                gap = _GAP.fullmatch(content)
                self._entries.append(_Entry(number, gap[2] if gap else content, gap[1].lower() if gap else None))
        self._exact: dict[str, list[_Entry]] = {}
        self._patterns: list[tuple[_Entry, re.Pattern[str]]] = []

    @classmethod
    def read(cls, path: Path) -> "AllowList":
        return cls(read_text(path))

    def resolve(self, tests: Collection[str]) -> None:
        """A test's id may itself hold ` #` or `*`, so the known ids decide how a line is read."""
        known = set(tests) if self._entries else set()
        for entry in self._entries:
            cuts = [entry.test[: comment.start()] for comment in _COMMENT.finditer(entry.test)]
            readings = [entry.test, *reversed(cuts)]
            quoted = _unquoted(entry.test)
            entry.test = quoted or next((reading for reading in readings if reading in known), readings[-1])
            if "*" in entry.test and entry.test not in known and quoted is None:
                self._patterns.append((entry, _compiled(entry.test)))
            else:
                self._exact.setdefault(entry.test, []).append(entry)

    def accepts(self, test: str, backend: str | None) -> bool:
        """`backend` names a gap. A test that may run nowhere may also have gaps."""
        # `file.py::*` also covers the file itself, where it was skipped whole.
        patterns = [entry for entry, pattern in self._patterns if pattern.match(test) or entry.test == f"{test}::*"]
        named = [*self._exact.get(test, ()), *patterns]
        fitting = [entry for entry in named if entry.backend in (None, backend)]
        for entry in fitting:
            entry.used = True
        return bool(fitting)

    def unneeded(self, checked_backends: Collection[str]) -> list[Json]:
        """Nothing is known of a gap on a backend that this merge does not require."""
        unused = [entry for entry in self._entries if not entry.used and entry.backend in (None, *checked_backends)]
        return [{"line": entry.line, "test": entry.test, "backend": entry.backend} for entry in unused]

    def updated(self, fleet: Json) -> str:
        """This file less its unneeded entries, plus whatever it lacks. Comments stay."""
        self.resolve(fleet["matrix"])
        never_ran = {entry["test"] for entry in fleet["never_ran"]}
        added = [_written(test) for test in sorted(never_ran) if not self.accepts(test, None)]
        for gap in fleet["gaps"]:
            if not self.accepts(gap["test"], gap["backend"]) and gap["test"] not in never_ran:
                added.append(f"gap {gap['backend']} {_written(gap['test'])}")
        dropped = {entry["line"] for entry in self.unneeded(fleet["required_backends"])}
        kept = "\n".join(line for number, line in enumerate(self._lines, start=1) if number not in dropped).rstrip()
        return "".join([f"{kept}\n" if kept else _HEADING, *(f"{line}\n" for line in added)])


def _compiled(pattern: str) -> re.Pattern[str]:
    """Only `*` is special: the brackets in an id are no character classes."""
    return re.compile(fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", pattern)))


def _written(test: str) -> str:
    plain = test.isprintable() and test == test.strip() and test[:1] not in ('"', "#", "") and not _GAP.fullmatch(test)
    return test if plain else json.dumps(test)


def _unquoted(text: str) -> str | None:
    try:
        return str(json.JSONDecoder().raw_decode(text)[0]) if text.startswith('"') else None
    except ValueError:
        return None
