"""Writing the files that users name. The extension chooses a report's format, and only our own kind is replaced."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from pytest_hwmatrix._fleet.changes import changes_markdown
from pytest_hwmatrix._fleet.fleet import build_fleet
from pytest_hwmatrix._fleet.html import changes_html, fleet_html
from pytest_hwmatrix._fleet.merge import Merged
from pytest_hwmatrix._fleet.overview import fleet_markdown
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import write_atomically
from pytest_hwmatrix._model.words import listed
from pytest_hwmatrix._names import REPORT_FORMATS
from pytest_hwmatrix._output.kinds import NAMES, REPORTS, Kind, may_replace
from pytest_hwmatrix._report.layout import published
from pytest_hwmatrix._report.markdown import run_markdown

_MARKDOWN_VIEWS: dict[Kind, Callable[[Json], str]] = {
    "run": run_markdown,
    "fleet": fleet_markdown,
    "diff": changes_markdown,
}


def check_writable(path: Path, kind: Kind) -> None:
    """Raise `InputError` unless a file of this kind may be written at the path.

    Every file that we replace passes this guard. Call it early too, so that an hour of tests is not lost to a typo.
    """
    if kind in REPORTS and path.suffix.lower() not in REPORT_FORMATS:
        raise InputError(f"{path} should end in {listed(REPORT_FORMATS, 'or')}, which chooses the format.")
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


def write_report(document: Json, path: Path, kind: Kind, merged: Merged | None = None) -> None:
    """Write a report in the format of the path's extension. A fleet's page needs the results that were `merged`."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        text = json.dumps(published(document)) + "\n"
    elif suffix == ".md":
        text = _MARKDOWN_VIEWS[kind](document)
    else:
        text = _page(document, kind, merged)
    write_text(path, text, kind)


def _page(document: Json, kind: Kind, merged: Merged | None) -> str:
    if kind == "diff":
        return changes_html(document)
    if merged is None:  # a run's page is that of a fleet of one
        merged = Merged()
        merged.add(document)
        document = build_fleet(merged)
    return fleet_html(document, merged, kind)


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} can't be written: {error.strerror or error}. Choose another path.")
