"""Writing reports, in the format that a path's extension names."""

import json
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import write_atomically
from pytest_hwmatrix._vocabulary import REPORT_FORMATS

if TYPE_CHECKING:
    from pytest_hwmatrix._report.merge import Merged


def check_writable(path: Path, formats: tuple[str, ...] | None = REPORT_FORMATS) -> None:
    """So that an hour of tests is not lost to a typo."""
    if formats is not None and path.suffix.lower() not in formats:
        raise InputError(f"{path} should end in {', '.join(formats[:-1])} or {formats[-1]}, which chooses the format.")
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise InputError(f"{path} can't be written: it exists, and is not a writable file. Choose another path.")
        target.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise unwritable(path, error) from None


def check_output(path: Path, formats: tuple[str, ...] | None = REPORT_FORMATS) -> None:
    """For the commands, which read run reports."""
    from pytest_hwmatrix._report.reading import is_run_report

    if is_run_report(path):
        raise InputError(f"{path} is a run report, and would be overwritten. Choose another path.")
    check_writable(path, formats)


def write_run(run: Json, path: Path) -> None:
    if path.suffix.lower() == ".html":
        from pytest_hwmatrix._report.fleet import build_fleet
        from pytest_hwmatrix._report.merge import Merged

        merged = Merged()
        merged.add(run)
        write_fleet(build_fleet(merged), merged, path)
    elif path.suffix.lower() == ".md":
        from pytest_hwmatrix._report.markdown import run_markdown

        write_text(path, run_markdown(run))
    else:
        write_text(path, json.dumps(run) + "\n")


def write_fleet(fleet: Json, merged: "Merged", path: Path) -> None:
    if path.suffix.lower() == ".html":
        from pytest_hwmatrix._report.html import fleet_html

        write_text(path, fleet_html(fleet, merged))
    elif path.suffix.lower() == ".md":
        from pytest_hwmatrix._report.markdown import fleet_markdown

        write_text(path, fleet_markdown(fleet))
    else:
        write_text(path, json.dumps(fleet) + "\n")


def write_text(path: Path, text: str) -> None:
    try:
        write_atomically(path, text)
    except OSError as error:
        raise unwritable(path, error) from None


def unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} can't be written: {error.strerror or error}. Choose another path.")
