"""Gives each collected test its case: a backend, devices, and the verdict on them."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._hooks.usage import Usage, is_test_case, our_fixtures
from pytest_hwmatrix._model.backends import BACKENDS, NVIDIA, spec_of
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.words import count_of, one_line
from pytest_hwmatrix._names import MATRIX_FIXTURES
from pytest_hwmatrix._select.markers import DEFAULT_TIMEOUT, Marked, read_markers
from pytest_hwmatrix._select.verdict import Variant, Verdict, needs_of, place_label, variant_id
from pytest_hwmatrix._state import CASE, Case, Context, Origin, case_of

# The name under which a case's variant is parametrized. pytest drops it from the test's fixtures afterwards.
_VARIANT = "_hwmatrix_variant"
# The id of a case less its own device parameter.
_OWN_ID = pytest.StashKey[str]()
# The xfail marks that a test has for its backend.
_MARKS = pytest.StashKey[list[pytest.Mark]]()
_UNMARKED = Marked()
_DEVICE = re.compile(r"([a-z_]+)(?::([0-9]{1,4}))?")
_ROW = type(pytest.param())


def test_id(item: pytest.Item) -> str:
    """The node id less its backend, and less the group that xdist may have appended."""
    if _OWN_ID in item.stash:
        return item.stash[_OWN_ID]
    nodeid = item.nodeid
    if item.parent is not None and nodeid.startswith(plain := f"{item.parent.nodeid}::{item.name}"):
        nodeid = plain
    variant = _variant_of(item)
    name, bracket, parameters = item.name.partition("[")
    if variant is None or not nodeid.endswith(item.name) or not parameters.startswith(label := place_label(variant)):
        return nodeid
    rest = parameters[len(label) :]
    return nodeid[: -len(item.name)] + name + ("" if rest == "]" else bracket + rest.removeprefix("-"))


def _variant_of(item: pytest.Item) -> Variant | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(_VARIANT) if callspec else None


class Cases:
    def __init__(self, context: Context, usage: Usage) -> None:
        self._context, self._usage, self._matrix = context, usage, context.matrix
        # Keyed by the marks' identities, which the values keep alive. Most tests share theirs with others.
        self._marked: dict[tuple[int, ...], tuple[Marked | InputError, Sequence[pytest.Mark]]] = {}
        self._cases: dict[tuple[int, Variant | None, Origin], Case] = {}
        self.parameters = DeviceParameters(context)
        self._default = context.settings.default_backend
        self._verdicts: dict[tuple[Needs, Variant | None], list[Verdict]] = {}

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        marked = self._read(self._usage.marks(metafunc.definition))
        if isinstance(marked, InputError):
            return  # `assign` makes it this test's error
        variants = self._matrix.variants(marked)
        metafunc.fixturenames.append(_VARIANT)
        metafunc.parametrize(_VARIANT, variants, ids=[variant_id(marked, variant) for variant in variants])

    def assign_where_needed(self, items: Iterable[pytest.Item]) -> None:
        for item in items:
            uses_us = _variant_of(item) is not None or self._usage.needs_backend(item)
            if (
                self._context.settings.device_param
                and (name := self.parameters.name_in(item))
                and not _variant_of(item)
            ):
                self._adopt_by_parameter(item, name, uses_us)
            elif uses_us:
                self.assign(item)
            elif self._default is not None:
                item.stash[CASE] = self._shared(_UNMARKED, Variant(self._default), "default")
                self.mark(item)

    def _adopt_by_parameter(self, item: pytest.Item, name: str, uses_us: bool) -> None:
        if (variant := self.parameters.variant_of(item, name)) is not None:
            item.stash[_OWN_ID] = self.parameters.id_without(item, name)
            item.stash[CASE] = self._case_for(item, variant, "parameter")
            self.mark(item)
        elif uses_us:
            self.assign(item)

    def isolate(self, item: pytest.Item) -> None:
        """As if it were marked `hw_isolated`."""
        case = case_of(item) or Case(_UNMARKED, Needs(), Verdict("cpu", (0,)), devices=("cpu",), origin="plain")
        marked = dataclasses.replace(case.marked, isolated=True, timeout=case.marked.timeout or DEFAULT_TIMEOUT)
        item.stash[CASE] = case._replace(marked=marked)

    def assign(self, item: pytest.Item) -> Case:
        item.stash[CASE] = self._case_for(item, _variant_of(item), "markers")
        self.mark(item)
        return item.stash[CASE]

    def judge_again(self, item: pytest.Item, inventory: Inventory, *, may_change_backend: bool) -> Case:
        """Give a test its devices anew, since some have turned out faulty.

        Only a test that runs once can change its backend, and only until the run's tests have been listed.
        """
        if inventory is not self._matrix.inventory:
            self._matrix = self._matrix._replace(inventory=inventory)
            self._cases.clear()
            self._verdicts.clear()
        before = item.stash[CASE]
        variant = before.variant if may_change_backend else before.variant or Variant(before.backend)
        case = item.stash[CASE] = self._shared(before.marked, variant, before.origin)
        if case.backend != before.backend or not case.devices:
            earlier_marks = item.stash.get(_MARKS, [])
            item.own_markers[:] = [mark for mark in item.own_markers if not any(mark is each for each in earlier_marks)]
            self.mark(item)
        return case

    def mark(self, item: pytest.Item) -> None:
        """Its verdict as marks, so that pytest attributes a skip to the test's own file."""
        case = item.stash[CASE]
        if case.verdict.reason is not None and not case.verdict.is_error(self._context.settings.on_broken):
            item.add_marker(_skip_mark(case.verdict.reason))
        for backends, arguments in case.marked.xfails:
            if case.devices and case.backend in backends:
                xfail = pytest.mark.xfail(**arguments)
                item.add_marker(xfail)
                item.stash.setdefault(_MARKS, []).append(xfail.mark)

    def _case_for(self, item: pytest.Item, variant: Variant | None, origin: Origin) -> Case:
        marked = self._read(self._usage.marks(item))
        mistake = str(marked) if isinstance(marked, InputError) else _misuse(item, marked, variant)
        if mistake is not None or isinstance(marked, InputError):
            return Case(
                Marked(), Needs(), Verdict(variant and variant.backend), variant, mistake=f"{item.nodeid}: {mistake}"
            )
        if variant is None and self._default is not None and _asks_for_no_hardware(marked):
            return self._shared(marked, Variant(self._default), "default")
        return self._shared(marked, variant, origin)

    def _shared(self, marked: Marked, variant: Variant | None, origin: Origin) -> Case:
        key = (id(marked), variant, origin)
        if key not in self._cases:
            self._cases[key] = self._judged(marked, variant, origin)
        return self._cases[key]

    def _read(self, marks: Sequence[pytest.Mark]) -> Marked | InputError:
        key = tuple(map(id, marks))
        if key not in self._marked:
            try:
                self._marked[key] = (read_markers(marks, self._context.known_backends), marks)
            except InputError as error:
                self._marked[key] = (error, marks)
        return self._marked[key][0]

    def _judged(self, marked: Marked, variant: Variant | None, origin: Origin) -> Case:
        needs = needs_of(marked, variant)
        slot, slots = self._context.worker or (0, 1)
        if (needs, variant) not in self._verdicts:
            self._verdicts[needs, variant] = [self._judge(needs, variant, each) for each in range(slots)]
        verdicts = self._verdicts[needs, variant]
        verdict = verdicts[slot % slots]
        devices = tuple(self._matrix.inventory.device_string(verdict.backend or "", index) for index in verdict.devices)
        return Case(
            marked, needs, verdict, variant, devices, placements=tuple(each.devices for each in verdicts), origin=origin
        )

    def _judge(self, needs: Needs, variant: Variant | None, slot: int) -> Verdict:
        if self._context.torchrun is not None:
            return self._matrix.judge_under_torchrun(needs, variant, self._context.torchrun)
        return self._matrix.judge(needs, variant, slot)


@functools.cache
def _skip_mark(reason: str) -> pytest.MarkDecorator:
    return pytest.mark.skip(reason=reason)


def _asks_for_no_hardware(marked: Marked) -> bool:
    """Its markers, such as `xfail_backend`, only say what to do with the backend that it gets."""
    return dataclasses.replace(marked.needs, skips=(), packages=()) == Needs() and not marked.world_sizes


def _misuse(item: pytest.Item, marked: Marked, variant: Variant | None) -> str | None:
    callspec: Any = getattr(item, "callspec", None)
    fixtures = getattr(item, "fixturenames", ())
    if callspec is not None:
        if not MATRIX_FIXTURES.isdisjoint(callspec.params):
            return (
                f"{min(MATRIX_FIXTURES.intersection(callspec.params))} can't be parametrized. Choose backends with "
                "requires_backend(...) or --hw-backends, and dtypes with hw_dtypes(...)."
            )
        for mark in callspec.marks:
            if mark.name == "hw_distributed" and variant and variant.world_size:
                return "hw_distributed is on the test and on a pytest.param. Keep one of the two."
            if mark.name == "hw_dtypes" or (mark.name == "hw_distributed" and marked.world_sizes_listed):
                what = "hw_dtypes" if mark.name == "hw_dtypes" else "A list for world_size"
                return f"{what} decides which cases a test has, so it can't go on a pytest.param. Put it on the test."
    lacks_dtype = marked.dtypes and not (variant and variant.dtype)
    if lacks_dtype or (marked.world_sizes_listed and not (variant and variant.world_size)):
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


class DeviceParameters:
    """For `--hw-device-param`."""

    def __init__(self, context: Context) -> None:
        self._names, self._inventory = context.settings.device_param, context.inventory
        self._known = {*BACKENDS, *context.known_backends}
        #: By function: the names in each call of `parametrize`, which are one piece of the id.
        self._groups: dict[str, list[list[str]]] = {}
        #: By function and names, of the calls that give a device beside other arguments: their rows of values.
        self._rows: dict[tuple[str, ...], list[Sequence[Any]]] = {}
        self._seen: set[str] = set()
        self._strange: collections.Counter[tuple[str, str]] = collections.Counter()

    def watch(self, metafunc: pytest.Metafunc) -> None:
        if not any(name in metafunc.fixturenames for name in self._names):
            return
        groups = self._groups[metafunc.definition.nodeid] = []
        stock: Callable[..., None] = metafunc.parametrize

        def parametrize(argnames: Any, argvalues: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            groups.append(group := argnames.replace(",", " ").split() if isinstance(argnames, str) else list(argnames))
            is_mixed = len(group) > 1 and not set(group).isdisjoint(self._names)
            argvalues = list(argvalues) if is_mixed else argvalues
            stock(argnames, argvalues, *args, **kwargs)
            if is_mixed:
                rows = [row.values if isinstance(row, _ROW) else row for row in argvalues]
                self._rows[(metafunc.definition.nodeid, *group)] = rows

        vars(metafunc)["parametrize"] = parametrize

    def name_in(self, item: pytest.Item) -> str | None:
        params = getattr(getattr(item, "callspec", None), "params", ())
        return next((name for name in self._names if name in params), None)

    def variant_of(self, item: Any, name: str) -> Variant | None:
        """None, with a notice, for a value that is no device."""
        self._seen.add(name)
        value = item.callspec.params[name]
        is_readable = isinstance(value, str) or (type(value).__module__, type(value).__name__) == ("torch", "device")
        kind, index = match.groups() if is_readable and (match := _DEVICE.fullmatch(str(value))) else ("", None)
        if kind == "gpu":  # Lightning's word
            kind = next((each for each in self._inventory.present() if each != "cpu"), NVIDIA)
        if kind not in self._known:
            if type(value).__name__ != "NotSetType":  # pytest's stand-in for an empty list of values
                self._strange[name, one_line(repr(value), 60)] += 1
            return None
        # ROCm's devices are called cuda too.
        inventory = self._inventory
        backend = next((each for each in inventory.present() if inventory.backend(each).device_string == kind), kind)
        return Variant(backend, int(index) if index and spec_of(backend).indexed else None)

    def id_without(self, item: Any, name: str) -> str:
        """The id that the same case has on every device."""
        function = f"{item.parent.nodeid}::{item.originalname}"
        groups, pieces = self._groups.get(function, []), _compat.pieces_of_id(item)
        if len(groups) != len(pieces):  # some are hidden
            groups, pieces = [list(item.callspec.params)], ["-".join(pieces)]
        kept = [
            _without(
                _renumbered(piece, group, name, self._rows.get((function, *group), [])),
                group,
                name,
                str(item.callspec.params[name]),
            )
            if name in group
            else piece
            for group, piece in zip(groups, pieces, strict=True)
            if group != [name]
        ]
        return f"{function}[{'-'.join(kept)}]" if kept else function

    def notices(self) -> list[str]:
        return [
            *(
                f"--hw-device-param={name}: no collected test has a parameter or a parametrized fixture of that name."
                for name in self._names
                if name not in self._seen
            ),
            *(
                f"--hw-device-param={name}: {value} is no known device, so {count_of(count, 'case')} had none."
                for (name, value), count in self._strange.items()
            ),
        ]


def _renumbered(piece: str, group: list[str], name: str, rows: list[Sequence[Any]]) -> str:
    """pytest names an object by its row, as in `dtype2`. Here only the rows of the same device count."""
    column, others = group.index(name), "|".join(re.escape(each) for each in group if each != name)

    def among_its_own(found: re.Match[str]) -> str:
        row = int(found[2])
        if row >= len(rows) or isinstance(rows[row][group.index(found[1])], str):  # a string that only looks like one
            return found[0]
        return f"{found[1]}{sum(str(each[column]) == str(rows[row][column]) for each in rows[:row])}"

    return re.sub(rf"(?<![^-])({others})([0-9]+)(?![^-])", among_its_own, piece)


def _without(piece: str, group: list[str], name: str, device: str) -> str:
    """`piece` is the id of several arguments at once. A dash in one of them hides which part is whose."""
    parts = piece.split("-")
    if len(parts) == len(group):
        return "-".join(part for part, owner in zip(parts, group, strict=True) if owner != name)
    return re.sub(rf"-({re.escape(device)}|{name}[0-9]+)(?=-|$)", "", f"-{piece}", count=1)[1:]
