"""Writing the files that users name. The extension chooses a report's format, and only our own kind is replaced."""

import json
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import write_atomically
from pytest_hwmatrix._names import REPORT_FORMATS
from pytest_hwmatrix._output.kinds import NAMES, REPORTS, Kind, may_replace
from pytest_hwmatrix._report.layout import published

if TYPE_CHECKING:
    from pytest_hwmatrix._fleet.merge import Merged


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
    return html.fleet_html(document, merged, kind)


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} can't be written: {error.strerror or error}. Choose another path.")
