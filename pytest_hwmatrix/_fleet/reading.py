"""Finds the run reports that a command was given, and reads them one at a time."""

import contextlib
import gc
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._fleet.merge import Merged
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.files import parse_document, read_bytes
from pytest_hwmatrix._report.run import KIND, SCHEMA, journal_of, recover, upgraded


class _ReportFile(NamedTuple):
    """A file that may be a run's report."""

    path: Path
    #: The user named the file itself, and not its folder.
    was_named: bool


def merge_files(paths: Sequence[Path], outputs: Collection[Path] = ()) -> Merged:
    merged = Merged()
    merged.duplicates = read_reports(paths, merged.add, outputs)
    return merged


def read_reports(paths: Sequence[Path], take: Callable[[Json], None], outputs: Collection[Path] = ()) -> list[Path]:
    """Call `take` with each distinct report, and return the files that repeat another. Raises `InputError`.

    A folder stands for the .json files under it, other than `outputs` and the reports of a merge or a diff.
    """
    digests = set()
    duplicates = []
    taken = 0
    with _without_garbage_collection():
        for file in _report_files(paths, outputs):
            data = read_bytes(file.path)
            digest = hashlib.sha1(data, usedforsecurity=False).digest()
            if digest in digests:
                duplicates.append(file.path)
                continue
            digests.add(digest)
            if _take_report(data, file, take):
                taken += 1
            del data  # or two files would be in memory while the next is read
    if not taken:
        raise InputError(f"no report was found in {', '.join(map(str, paths))}. Each should be {KIND}.")
    return duplicates


def _take_report(data: bytes, file: _ReportFile, take: Callable[[Json], None]) -> bool:
    """Parse a file and call `take` with it, completed from its journal if its run died. Return whether it was taken."""
    document = parse_document(data, file.path, KIND, SCHEMA)
    try:
        if document.get("complete") is False:
            document = recover(journal_of(file.path), document.get("run_id")) or document
        is_merge_or_diff = "never_ran" in document or "newly_failing" in document
        if is_merge_or_diff and not file.was_named:
            return False
        take(upgraded(document))
    except InputError as error:
        raise InputError(f"{file.path} is not {KIND}: {error}.") from None
    return True


def _report_files(paths: Sequence[Path], outputs: Collection[Path]) -> Iterator[_ReportFile]:
    """Yield the files that were named, and those in the folders that were."""
    real_outputs = set(map(os.path.realpath, outputs))
    for path in paths:
        if not os.path.isdir(path):
            yield _ReportFile(path, was_named=True)
            continue
        for file in sorted(path.rglob("*.json")):
            if os.path.isdir(file) or os.path.realpath(file) in real_outputs:
                continue
            if os.path.exists(file) and not os.path.isfile(file):  # a pipe would wait for a writer
                raise InputError(f"{file} is not a file. Take it out of the folder.")
            yield _ReportFile(file, was_named=False)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. JSON has no cycles, and collecting would scan the growing matrix over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
