"""Folds run reports into the test-by-backend matrix, one report at a time, so that memory stays small."""

import contextlib
import gc
import hashlib
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_hwmatrix._model.codec import Json, decode
from pytest_hwmatrix._model.documents import parse_document, read_bytes
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._report.journal import journal_of, recover
from pytest_hwmatrix._report.recorder import OUTCOMES, RAN, SEVERITY, SMOKE_PREFIX, Outcome
from pytest_hwmatrix._report.run import KIND, SCHEMA, Heading, read_heading

#: (severity, position of the runner, reason, category)
WorstResult = tuple[int, int, str | None, str | None]
_RAN = frozenset(SEVERITY[outcome] for outcome in RAN)
_FAILED, _PASSED = SEVERITY["error"], SEVERITY["passed"]


@dataclass(kw_only=True)
class _Result:
    test: str
    backend: str | None
    outcome: Outcome
    reason: str | None = None
    category: str | None = None
    requirements: int | None = None


@dataclass
class Runner:
    """All the reports with one name and one kind of evidence, such as a runner's shards."""

    name: str
    evidence: str
    headings: list[Heading] = field(default_factory=list)
    counts: list[int] = field(default_factory=lambda: [0] * len(OUTCOMES))

    @property
    def ran_tests(self) -> bool:
        return self.evidence == "real" and any(self.counts) and any(heading.mode == "run" for heading in self.headings)


@dataclass
class Column:
    """What is known of one backend, on one kind of evidence."""

    #: The worst outcome of each test.
    cells: dict[str, WorstResult] = field(default_factory=dict)
    ran: set[str] = field(default_factory=set)
    #: Of the passes whose use of the device is known: whether any used it.
    touched: dict[str, bool] = field(default_factory=dict)


class Merged:
    def __init__(self) -> None:
        self.runners: list[Runner] = []
        #: By (backend, evidence).
        self.columns: dict[tuple[str | None, str], Column] = {}
        self.needs: dict[str, Needs] = {}
        #: Modules and folders that were skipped whole or could not be collected.
        self.collectors: set[str] = set()
        #: Those of them that a `--collect-only` run could not see into.
        self.unlisted: set[str] = set()
        #: (node id, runner, reason)
        self.smoke_failures: list[tuple[str, str, str | None]] = []
        self.duplicates: list[Path] = []

    def add(self, document: Json) -> None:
        heading = read_heading(document)
        key = (heading.runner, heading.evidence)
        position = next(
            (at for at, each in enumerate(self.runners) if (each.name, each.evidence) == key), len(self.runners)
        )
        if position == len(self.runners):
            self.runners.append(Runner(*key))
        self.runners[position].headings.append(heading)
        try:
            self._add_results(document["results"], heading, position)
            if heading.mode == "collect-only":
                self.unlisted.update(result["test"] for result in document["results"] if result.get("collector"))
        except (KeyError, TypeError, IndexError, AttributeError):
            decode(tuple[_Result, ...], document["results"], "results")  # slow, but it names the field
            raise InputError("a result refers to requirements that it does not list") from None

    def _add_results(self, results: list[Json], heading: Heading, position: int) -> None:
        """This loop sets the speed of a merge, so it checks a field only where it keeps one."""
        counts, needs = self.runners[position].counts, self.needs
        columns: dict[str | None, Column] = {}
        for result in results:
            test, backend, severity = result["test"], result["backend"], SEVERITY[result["outcome"]]
            counts[severity] += 1
            column = columns.get(backend)
            if column is None:
                if not isinstance(backend, str | None):
                    raise TypeError(result)
                column = columns[backend] = self.columns.setdefault((backend, heading.evidence), Column())
            cell = column.cells.get(test)
            # Of two skips, "found 4 of 8" says more than that another runner has no such hardware at all.
            if cell is None or severity > cell[0] or (cell[3] == "absent" and result.get("category") == "insufficient"):
                reason, category = result.get("reason"), result.get("category")
                if not (type(test) is str and isinstance(reason, str | None) and isinstance(category, str | None)):
                    raise TypeError(result)
                if test.startswith(SMOKE_PREFIX):
                    self.smoke_failures += [(test, heading.runner, reason)] if severity >= _FAILED else []
                    continue
                column.cells[test] = (severity, position, reason, category)
                if result.get("collector"):
                    self.collectors.add(test)
            if severity in _RAN:
                column.ran.add(test)
                if (touched := result.get("touched")) is not None and severity == _PASSED:
                    column.touched[test] = bool(touched) or column.touched.get(test, False)
            if test not in needs and (index := result.get("requirements")) is not None:
                needs[test] = heading.requirements[index]


def merge_files(paths: Sequence[Path], outputs: Collection[Path] = ()) -> Merged:
    merged = Merged()
    merged.duplicates = read_reports(paths, merged.add, outputs)
    return merged


def read_reports(paths: Sequence[Path], take: Callable[[Json], None], outputs: Collection[Path] = ()) -> list[Path]:
    """A folder stands for the .json files under it, less `outputs` and fleets. Returns the repeated files."""
    digests, duplicates, taken = set(), [], 0
    with _without_collector():
        for path, named in _report_files(paths, set(map(os.path.realpath, outputs))):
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
                if named or "never_ran" not in document:
                    take(document)
                    taken += 1
            except InputError as error:
                raise InputError(f"{path} is not {KIND}: {error}.") from None
            del data, document
    if not taken:
        raise InputError(f"no report was found in {', '.join(map(str, paths))}. Each should be {KIND}.")
    return duplicates


def is_run_report(path: Path) -> bool:
    try:
        return os.path.isfile(path) and "results" in parse_document(read_bytes(path), path, KIND, sys.maxsize)
    except InputError:
        return False


def _report_files(paths: Sequence[Path], outputs: Collection[str]) -> Iterator[tuple[Path, bool]]:
    for path in paths:
        if os.path.isdir(path):
            found = (
                file
                for file in sorted(path.rglob("*.json"))
                if not os.path.isdir(file) and os.path.realpath(file) not in outputs
            )
            yield from ((file, False) for file in found)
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
