"""Tells the files that any release has written from all others, by what they hold."""

import re
import sys
from pathlib import Path
from typing import Literal

from pytest_hwmatrix._model.documents import parse_document, read_bytes, read_text
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.ids import content_of, lines_of

Kind = Literal["run", "fleet", "diff", "journal", "allow", "known"]
REPORTS = ("run", "fleet", "diff")
NAMES: dict[Kind, str] = {
    "run": "a run report",
    "fleet": "a report of `hwmatrix merge`",
    "diff": "a report of `hwmatrix diff`",
    "journal": "a run's journal",
    "allow": "an allow file",
    "known": "a known-failures file",
}
_JSON_KEYS = {"run": {"runner", "results"}, "fleet": {"never_ran"}, "diff": {"newly_failing"}}
_HEADINGS = {"## hwmatrix: the fleet": "fleet", "## hwmatrix: what changed": "diff"}
_KNOWN_LINE = re.compile(r"(fail|flaky|crash|skip)\s|\[", re.IGNORECASE)
#: A node id, a pattern or a path, perhaps after `gap BACKEND`.
_ALLOW_LINE = re.compile(r"""(gap\s+\w+\s+)?([^=(]*::|"|\S*[*/]|[\w.-]+\.py\b|tests?\w*\s*(#|$))""")
_NAMES_A_TEST = re.compile(r"::|\.py\b|test", re.IGNORECASE)
#: In these, lines that start with # say nothing about the kind.
_NEVER_LISTS = (".py", ".md", ".json", ".html", ".toml", ".ini", ".cfg", ".yml", ".yaml", ".sh")


def may_replace(path: Path, kind: Kind) -> bool:
    """Whether the file is empty, or of that kind."""
    try:
        if not (data := read_bytes(path)).strip():
            return True
        if kind in ("allow", "known"):
            return path.suffix.lower() not in _NEVER_LISTS and _is_list(read_text(path), kind)
        if kind == "journal":
            return data.startswith(b'{"schema":')
        if path.suffix.lower() == ".json":
            return _JSON_KEYS[kind] <= parse_document(data, path, NAMES[kind], sys.maxsize).keys()
        text = read_text(path)
    except InputError:
        return False
    if path.suffix.lower() == ".html":  # a run's page is that of a fleet of one
        return f"<title>hwmatrix: what {'changed' if kind == 'diff' else 'ran where'}</title>" in text[:2000]
    heading = lines_of(text[:2000])[0]
    return heading.startswith("## hwmatrix: ") and _HEADINGS.get(heading, "run") == kind


def _is_list(text: str, kind: Kind) -> bool:
    entries = list(filter(None, map(content_of, lines_of(text))))
    if kind == "known":
        return all(map(_KNOWN_LINE.match, entries))
    if any(map(_KNOWN_LINE.match, entries)) or "`pytest --hw-known`" in text[:200]:
        return False
    are_ids = all(map(_ALLOW_LINE.match, entries)) and any(map(_NAMES_A_TEST.search, entries))
    return are_ids or not entries or "`hwmatrix merge --allow`" in text[:200]
