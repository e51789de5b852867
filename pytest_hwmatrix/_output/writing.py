"""Writing the files that users name. The extension chooses a report's format, and only our own kind is replaced."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import parse_document, read_bytes, read_text, write_atomically
from pytest_hwmatrix._model.ids import content_of, lines_of
from pytest_hwmatrix._names import REPORT_FORMATS
from pytest_hwmatrix._report.layout import published

if TYPE_CHECKING:
    from pytest_hwmatrix._fleet.merge import Merged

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


def check_writable(path: Path, kind: Kind) -> None:
    """The guard of every file that we replace. Call it early too, so that an hour of tests is not lost to a typo."""
    if kind in REPORTS and path.suffix.lower() not in REPORT_FORMATS:
        *most, last = REPORT_FORMATS
        raise InputError(f"{path} should end in {', '.join(most)} or {last}, which chooses the format.")
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise InputError(f"{path} can't be written: it exists, and is not a writable file. Choose another path.")
        if target.exists() and not may_replace(path, kind):
            raise InputError(
                f"{path} is not {NAMES[kind]}, and would be overwritten. Choose another path, or remove that file."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise unwritable(path, error) from None


def write_text(path: Path, text: str, kind: Kind) -> None:
    check_writable(path, kind)
    try:
        write_atomically(path, text)
    except OSError as error:
        raise unwritable(path, error) from None


def write_report(document: Json, path: Path, kind: Kind, merged: "Merged | None" = None) -> None:
    """A fleet's page needs the results that were `merged` into it."""
    suffix = path.suffix.lower()
    text = json.dumps(published(document)) + "\n" if suffix == ".json" else _for_people(document, suffix, kind, merged)
    write_text(path, text, kind)


def _for_people(document: Json, suffix: str, kind: Kind, merged: "Merged | None") -> str:
    from pytest_hwmatrix._fleet import changes, findings, fleet, html, merge
    from pytest_hwmatrix._report.summary import run_markdown

    if suffix == ".md":
        return {"run": run_markdown, "fleet": findings.fleet_markdown, "diff": changes.changes_markdown}[kind](document)
    if kind == "diff":
        return html.changes_html(document)
    if merged is None:  # a run's page is that of a fleet of one
        merged = merge.Merged()
        merged.add(document)
        document = fleet.build_fleet(merged)
    return html.fleet_html(document, merged)


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} can't be written: {error.strerror or error}. Choose another path.")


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
