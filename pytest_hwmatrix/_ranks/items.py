"""A pytest item on its way to a rank: the order that names it, and its marks."""

import json
import warnings
from pathlib import Path

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.errors import IncompatibleError
from pytest_hwmatrix._ranks.exceptions import loaded_class
from pytest_hwmatrix._ranks.protocol import Mark, RunTest, Xfail
from pytest_hwmatrix._ranks.results import ClassName
from pytest_hwmatrix._state import abort_test

#: pytest has acted on these marks by the time a test is sent.
_ALREADY_APPLIED = ("skip", "skipif", "xfail", "parametrize", "usefixtures")


def abort_if_pytest_is_unfit() -> None:
    """End the running test if this release of pytest lacks something that ranks need."""
    try:
        _compat.check_for_ranks()
    except IncompatibleError as error:
        abort_test(f"To run a test in another process, {error}")


def names_in_file(item: pytest.Item) -> list[str]:
    """Return the names by which a rank finds a test. Node ids won't do, as they depend on arguments and on xdist."""
    return [node.name for node in item.listchain() if node.path == item.path and not isinstance(node, pytest.File)]


def order_to_run(item: pytest.Item, keep: int, shared_path: Path) -> RunTest:
    marks = [Mark(mark.name, mark.args, dict(mark.kwargs)) for mark in item.own_markers]
    return RunTest(
        path=str(item.path),
        names=names_in_file(item),
        xfail=_xfail_of(item),
        marks=[mark for mark in marks if mark.name not in _ALREADY_APPLIED and _is_plain_data(mark)],
        keep=keep,
        shared_path=str(shared_path),
    )


def _xfail_of(item: pytest.Item) -> Xfail | None:
    xfail = _compat.xfail_of(item)
    if xfail is None:
        return None
    raises = xfail.raises if isinstance(xfail.raises, tuple) else filter(None, [xfail.raises])
    names = [ClassName(getattr(kind, "__module__", ""), getattr(kind, "__qualname__", "")) for kind in raises]
    return Xfail(str(xfail.reason), bool(xfail.strict), names)


def _is_plain_data(mark: Mark) -> bool:
    try:
        json.dumps(mark)
    except (TypeError, ValueError):
        return False
    return True


def apply_marks(item: pytest.Item, order: RunTest) -> None:
    """Give a rank's item the marks that the owner's has."""
    present = {mark.name for mark in item.own_markers}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the owner has warned of unknown marks
        for mark in order.marks:
            if mark.name not in present:
                item.add_marker(getattr(pytest.mark, mark.name).with_args(*mark.args, **mark.kwargs))
    _replace_xfail(item, order.xfail)


def _replace_xfail(item: pytest.Item, xfail: Xfail | None) -> None:
    names = xfail.raises if xfail else []
    raises = tuple(filter(None, map(loaded_class, names)))
    if len(raises) < len(names):  # such as a `RaisesGroup`, which only the rank's own copy of the mark can supply
        return
    for node in item.listchain():
        node.own_markers[:] = [mark for mark in node.own_markers if mark.name != "xfail"]
    if xfail is not None:
        item.add_marker(pytest.mark.xfail(reason=xfail.reason, strict=xfail.strict, raises=raises or None))
