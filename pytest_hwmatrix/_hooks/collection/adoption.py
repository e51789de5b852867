"""Tests that use none of our names: which backend their own parameter, or `--hw-default-backend`, puts them on."""

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.state import Context
from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.words import count_of, one_line
from pytest_hwmatrix._select.matrix import Cell

_DEVICE = re.compile(r"([a-z_]+)(?::([0-9]{1,4}))?")
_ROW = type(pytest.param())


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

    def cell_of(self, item: Any, name: str) -> Cell | None:
        """None, with a notice, for a value that is no device."""
        self._seen.add(name)
        value = item.callspec.params[name]
        is_readable = isinstance(value, str) or (type(value).__module__, type(value).__name__) == ("torch", "device")
        kind, index = match.groups() if is_readable and (match := _DEVICE.fullmatch(str(value))) else ("", None)
        if kind not in self._known:
            if type(value).__name__ != "NotSetType":  # pytest's stand-in for an empty list of values
                self._strange[name, one_line(repr(value), 60)] += 1
            return None
        # ROCm's devices are called cuda too.
        inventory = self._inventory
        backend = next((each for each in inventory.present() if inventory.backend(each).device_string == kind), kind)
        return Cell(backend, int(index) if index and spec_of(backend).indexed else None)

    def id_without(self, item: Any, name: str) -> str:
        """The id that the same case has on every device."""
        function = f"{item.parent.nodeid}::{item.originalname}"
        groups, pieces = self._groups.get(function, []), compat.pieces_of_id(item)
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
