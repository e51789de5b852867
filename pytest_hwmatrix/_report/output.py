"""Writing the files that users name. The extension chooses a report's format, and only our own kind is replaced."""

import json
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import write_atomically
from pytest_hwmatrix._report.kinds import NAMES, REPORTS, Kind, may_replace
from pytest_hwmatrix._vocabulary import REPORT_FORMATS

if TYPE_CHECKING:
    from pytest_hwmatrix._report.merge import Merged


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


def write_run(run: Json, path: Path) -> None:
    if path.suffix.lower() == ".html":
        from pytest_hwmatrix._report.fleet import build_fleet
        from pytest_hwmatrix._report.merge import Merged

        merged = Merged()
        merged.add(run)
        write_fleet(build_fleet(merged), merged, path)
    elif path.suffix.lower() == ".md":
        from pytest_hwmatrix._report.markdown import run_markdown

        write_text(path, run_markdown(run), "run")
    else:
        write_text(path, json.dumps(run) + "\n", "run")


def write_fleet(fleet: Json, merged: "Merged", path: Path) -> None:
    if path.suffix.lower() == ".html":
        from pytest_hwmatrix._report.html import fleet_html

        write_text(path, fleet_html(fleet, merged), "fleet")
    elif path.suffix.lower() == ".md":
        from pytest_hwmatrix._report.markdown import fleet_markdown

        write_text(path, fleet_markdown(fleet), "fleet")
    else:
        write_text(path, json.dumps(fleet) + "\n", "fleet")


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} can't be written: {error.strerror or error}. Choose another path.")
