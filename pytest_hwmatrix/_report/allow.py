"""The allow file: tests that are known not to run, one per line. People edit it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.documents import read_text
from pytest_hwmatrix._model.ids import IdIndex, content_of, lines_of, read_id, write_id

_GAP = re.compile(r"gap\s+(\w+)\s+(\S.*)")
_HEADING = """\
# Tests that `hwmatrix merge --allow` accepts. Remove a line once its test runs.
#   TEST               may run nowhere
#   gap BACKEND TEST   may never run on that backend
# In TEST, * stands for any text. # starts a comment.
"""


@dataclass
class _Allowance:
    line: int
    #: With its comment, until `AllowList.resolve` knows where the id ends.
    test: str
    backend: str | None
    used: bool = False


class AllowList:
    def __init__(self, text: str = "") -> None:
        self._lines = lines_of(text)
        self._entries = []
        for number, line in enumerate(self._lines, start=1):
            if content := content_of(line):
                gap = _GAP.fullmatch(content)
                self._entries.append(_Allowance(number, gap[2] if gap else content, gap[1].lower() if gap else None))
        self._index: IdIndex[_Allowance] = IdIndex(())

    @classmethod
    def read(cls, path: Path) -> "AllowList":
        return cls(read_text(path))

    def resolve(self, tests: Collection[str]) -> None:
        known = set(tests) if self._entries else set()
        ids = [read_id(entry.test, known) for entry in self._entries]
        for entry, written in zip(self._entries, ids, strict=True):
            entry.test = written.test
        self._index = IdIndex(zip(ids, self._entries, strict=True))

    def accepts(self, test: str, backend: str | None) -> bool:
        """`backend` names a gap. A test that may run nowhere may also have gaps."""
        fitting = [entry for entry in self._index.find(test) if entry.backend in (None, backend)]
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


def _written(test: str) -> str:
    return json.dumps(test) if _GAP.fullmatch(test) else write_id(test)
