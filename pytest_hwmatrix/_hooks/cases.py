"""Gives each collected test its case: a backend, devices, and the verdict on them."""

import unittest
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.usage import Usage, our_fixtures
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._select.markers import Marked, read_markers
from pytest_hwmatrix._select.matrix import Cell, Matrix, cell_id, needs_of, place_label
from pytest_hwmatrix._select.verdict import Verdict
from pytest_hwmatrix._vocabulary import MATRIX_FIXTURES, MATRIX_MARKERS

# The name under which a case's cell is parametrized. pytest drops it from the test's fixtures afterwards.
_CELL = "_hwmatrix_cell"


class Case(NamedTuple):
    marked: Marked
    needs: Needs
    verdict: Verdict
    #: None for a test that runs once.
    cell: Cell | None = None
    devices: tuple[str, ...] = ()
    #: A mistake in the test's markers.
    mistake: str | None = None
    #: Its devices on every xdist worker, so that all workers sort their tests alike.
    placements: tuple[tuple[int, ...], ...] = ()
    #: In a rank, which of `devices` is its own.
    own: int = 0

    @property
    def backend(self) -> str | None:
        return self.verdict.backend

    @property
    def device(self) -> str:
        return self.devices[self.own]

    @property
    def dtype(self) -> str:
        return (self.cell and self.cell.dtype) or "float32"

    @property
    def is_distributed(self) -> bool:
        return self.needs.world_size is not None


CASE = pytest.StashKey[Case]()
#: (needs, cell or None, slot) to a verdict.
Judge = Callable[[Needs, Cell | None, int], Verdict]


def test_id(item: pytest.Item) -> str:
    """The node id less its backend, and less the group that xdist may have appended."""
    nodeid = item.nodeid
    if item.parent is not None and nodeid.startswith(plain := f"{item.parent.nodeid}::{item.name}"):
        nodeid = plain
    cell = _cell_of(item)
    name, bracket, parameters = item.name.partition("[")
    if cell is None or not nodeid.endswith(item.name) or not parameters.startswith(label := place_label(cell)):
        return nodeid
    rest = parameters[len(label) :]
    return nodeid[: -len(item.name)] + name + ("" if rest == "]" else bracket + rest.removeprefix("-"))


def names_in_file(item: pytest.Item) -> list[str]:
    """How a rank finds the parent's test. Node ids won't do, as they depend on the arguments and on xdist."""
    return [node.name for node in item.listchain() if node.path == item.path and not isinstance(node, pytest.File)]


def _cell_of(item: pytest.Item) -> Cell | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(_CELL) if callspec else None


def is_test_case(item: pytest.Item) -> bool:
    return issubclass(getattr(item, "cls", None) or object, unittest.TestCase)


class Collector:
    def __init__(
        self, usage: Usage, matrix: Matrix, judge: Judge, known: Collection[str], *, slot: int, slots: int
    ) -> None:
        self._usage, self._matrix, self._judge, self._known = usage, matrix, judge, known
        self._slot, self._slots = slot, slots
        # Keyed by the marks' identities, which the values keep alive. Most tests share theirs with others.
        self._marked: dict[tuple[int, ...], tuple[Marked | InputError, Sequence[pytest.Mark]]] = {}
        self._cases: dict[tuple[int, Cell | None], Case] = {}
        self._verdicts: dict[tuple[Needs, Cell | None], list[Verdict]] = {}

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        marked = self._read(self._usage.marks(metafunc.definition))
        if isinstance(marked, InputError):
            return  # `case_for` makes it this test's error
        cells = self._matrix.cells(marked)
        metafunc.fixturenames.append(_CELL)
        metafunc.parametrize(_CELL, cells, ids=[cell_id(marked, cell) for cell in cells])

    def case_for(self, item: pytest.Item) -> Case:
        marked, cell = self._read(self._usage.marks(item)), _cell_of(item)
        mistake = str(marked) if isinstance(marked, InputError) else _misuse(item, marked, cell)
        if mistake is not None or isinstance(marked, InputError):
            return Case(Marked(), Needs(), Verdict(cell and cell.backend), cell, mistake=f"{item.nodeid}: {mistake}")
        key = (id(marked), cell)
        if key not in self._cases:
            self._cases[key] = self._judged(marked, cell)
        return self._cases[key]

    def _read(self, marks: Sequence[pytest.Mark]) -> Marked | InputError:
        key = tuple(map(id, marks))
        if key not in self._marked:
            try:
                self._marked[key] = (read_markers(marks, self._known), marks)
            except InputError as error:
                self._marked[key] = (error, marks)
        return self._marked[key][0]

    def _judged(self, marked: Marked, cell: Cell | None) -> Case:
        needs = needs_of(marked, cell)
        if (needs, cell) not in self._verdicts:
            self._verdicts[needs, cell] = [self._judge(needs, cell, slot) for slot in range(self._slots)]
        verdicts = self._verdicts[needs, cell]
        verdict = verdicts[self._slot % self._slots]
        devices = tuple(self._matrix.inventory.device_string(verdict.backend or "", index) for index in verdict.devices)
        return Case(marked, needs, verdict, cell, devices, placements=tuple(each.devices for each in verdicts))


def _misuse(item: pytest.Item, marked: Marked, cell: Cell | None) -> str | None:
    callspec: Any = getattr(item, "callspec", None)
    fixtures = getattr(item, "fixturenames", ())
    if callspec is not None:
        if not MATRIX_FIXTURES.isdisjoint(callspec.params):
            return (
                f"{min(MATRIX_FIXTURES.intersection(callspec.params))} can't be parametrized. Choose backends with "
                "requires_backend(...) or --hw-backends, and dtypes with hw_dtypes(...)."
            )
        for mark in callspec.marks:
            if mark.name in MATRIX_MARKERS:
                return (
                    f"{mark.name} decides which cases a test has, so it can't go on a pytest.param. Put it on the test."
                )
    lacks_dtype = marked.dtypes and not (cell and cell.dtype)
    if lacks_dtype or (marked.world_sizes_listed and not (cell and cell.world_size)):
        what = "hw_dtypes" if lacks_dtype else "a list for world_size"
        if is_test_case(item):
            return f"a TestCase method runs once, so it can't take {what}. Write a test function, or a method for each."
        return (
            f"{what} was added after the test's cases were made. Put the marker on the test, its class or its module."
        )
    if marked.dtypes and "hw_dtype" not in fixtures:
        return (
            "hw_dtypes parametrizes the hw_dtype fixture, which the test does not use. Add hw_dtype to its arguments."
        )
    if "hw_rank" in fixtures and not marked.world_sizes and "hw_rank" in our_fixtures(item):
        return "hw_rank exists only in a distributed test. Add @pytest.mark.hw_distributed(world_size=2)."
    return None


def group_by_device(items: list[pytest.Item], backend_order: Sequence[str]) -> None:
    """So that a wider fixture is built once per device. Other tests keep their places in the first group."""
    rank_of = {name: position for position, name in enumerate(backend_order)}
    wider: dict[int, set[str]] = {}

    def place(item: pytest.Item) -> tuple[Any, ...] | None:
        case = item.stash.get(CASE, None)
        fixtures = getattr(item, "fixturenames", ())
        if case is None or not case.devices or (MATRIX_FIXTURES.isdisjoint(fixtures) and not case.is_distributed):
            return None
        if id(fixtures) not in wider:
            in_use = compat.fixtures_in_use(item)
            wider[id(fixtures)] = {
                name for fixture in in_use if fixture.scope != "function" for name in fixture.argnames
            }
        used = wider[id(fixtures)]
        # Ranks on an accelerator are kept only while the very next test can use them.
        team = case.placements if case.is_distributed and case.backend != "cpu" else ()
        several = case.placements if "hw_devices" in used and len(case.devices) > 1 else ()
        first_devices = tuple(devices[0] for devices in case.placements)
        return rank_of[case.backend or ""], team, first_devices, several, case.dtype if "hw_dtype" in used else ""

    places = [place(item) for item in items]
    first = min(filter(None, places), default=())
    order = sorted(range(len(items)), key=lambda position: places[position] or first)
    items[:] = [items[position] for position in order]
