"""Finding and opening run reports, one at a time."""

import contextlib
import gc
import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.documents import parse_document, read_bytes
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._report.earlier import upgraded
from pytest_hwmatrix._report.journal import journal_of, recover
from pytest_hwmatrix._report.run import KIND, SCHEMA


def read_reports(paths: Sequence[Path], take: Callable[[Json], None], outputs: Collection[Path] = ()) -> list[Path]:
    """A folder stands for the .json files under it, less `outputs`, fleets and diffs. Returns the repeated files."""
    digests, duplicates, taken = set(), [], 0
    with _without_collector():
        for path, named in _report_files(paths, set(map(os.path.realpath, outputs))):
            if not named and os.path.exists(path) and not os.path.isfile(path):  # a pipe would wait for a writer
                raise InputError(f"{path} is not a file. Take it out of the folder.")
            data = read_bytes(path)
            digest = hashlib.sha1(data, usedforsecurity=False).digest()
            if digest in digests:
                duplicates.append(path)
                continue
            digests.add(digest)
            document = parse_document(data, path, KIND, SCHEMA)
            try:
                if document.get("complete") is False:
                    document = recover(journal_of(path), document.get("run_id")) or document
                if named or document.keys().isdisjoint({"never_ran", "newly_failing"}):
                    take(upgraded(document))
                    taken += 1
            except InputError as error:
                raise InputError(f"{path} is not {KIND}: {error}.") from None
            del data, document
    if not taken:
        raise InputError(f"no report was found in {', '.join(map(str, paths))}. Each should be {KIND}.")
    return duplicates


def _report_files(paths: Sequence[Path], outputs: Collection[str]) -> Iterator[tuple[Path, bool]]:
    """Each file, and whether it was named itself."""
    for path in paths:
        if os.path.isdir(path):
            for file in sorted(path.rglob("*.json")):
                if not os.path.isdir(file) and os.path.realpath(file) not in outputs:
                    yield file, False
        else:
            yield path, True


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """JSON has no cycles, and collecting would scan the growing matrix over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
