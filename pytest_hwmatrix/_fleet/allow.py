"""The allow file: tests that are known not to run, one per line. People edit it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.files import read_list
from pytest_hwmatrix._model.ids import IdIndex, Scope, WrittenId, content_of, lines_of, read_id, write_id

_GAP = re.compile(r"gap\s+(\w+)\s+(\S.*)")
HEADING = """\
# Tests that `hwmatrix merge --allow` accepts. Remove a line once its test runs.
#   TEST               may run nowhere
#   gap BACKEND TEST   may never run on that backend
# In TEST, * stands for any text. # starts a comment.
"""


@dataclass
class _Allowance:
    line: int
    #: The id and its comment. Only the known ids tell where one ends.
    text: str
    backend: str | None
    used: bool = False
    #: Once it is resolved.
    id: WrittenId = WrittenId("", False, "")  # noqa: RUF009 - it is immutable
    #: The reports list every test that it can stand for.
    is_covered: bool = False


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
        return cls(read_list(path))

    def resolve(self, tests: Collection[str], scopes: Collection[Scope]) -> None:
        known = set(tests) if self._entries else set()
        ids = [read_id(entry.text, known) for entry in self._entries]
        for entry, written in zip(self._entries, ids, strict=True):
            entry.id = written
            is_listed = not written.is_pattern and written.test in known
            entry.is_covered = is_listed or any(scope.covers(written) for scope in scopes)
        self._index = IdIndex(zip(ids, self._entries, strict=True))

    def accepts(self, test: str, backend: str | None) -> bool:
        """`backend` names a gap. A test that may run nowhere may also have gaps."""
        fitting = [entry for entry in self._index.find(test) if entry.backend in (None, backend)]
        for entry in fitting:
            entry.used = True
        return bool(fitting)

    def unneeded(self, checked_backends: Collection[str]) -> list[Json]:
        """Nothing is known of a gap on a backend that this merge does not require."""
        judged = [entry for entry in self._entries if entry.is_covered and entry.backend in (None, *checked_backends)]
        return [{"line": each.line, "test": each.id.test, "backend": each.backend} for each in judged if not each.used]

    def updated(self, fleet: Json, scopes: Collection[Scope]) -> str:
        """This file less its unneeded entries, plus whatever it lacks. Comments stay."""
        self.resolve(fleet["matrix"], scopes)
        never_ran = {entry["test"] for entry in fleet["never_ran"]}
        added = [_written(test) for test in sorted(never_ran) if not self.accepts(test, None)]
        for gap in fleet["gaps"]:
            if not self.accepts(gap["test"], gap["backend"]) and gap["test"] not in never_ran:
                added.append(f"gap {gap['backend']} {_written(gap['test'])}")
        dropped = {entry["line"] for entry in self.unneeded(fleet["required_backends"])}
        comments = {entry.line: entry.id.comment for entry in self._entries if entry.line in dropped}
        lines = [comments.get(at, line) for at, line in enumerate(self._lines, start=1) if comments.get(at) != ""]
        kept = "\n".join(lines).rstrip()
        return "".join([f"{kept}\n" if kept else HEADING, *(f"{line}\n" for line in added)])


def _written(test: str) -> str:
    return json.dumps(test) if _GAP.fullmatch(test) else write_id(test)
