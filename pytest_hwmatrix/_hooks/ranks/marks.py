"""The parent's marks stand in a rank, whose hooks see only one file and may have come to others."""

import json
import warnings

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._ranks.exceptions import loaded_class

#: pytest has acted on these by the time a test is sent.
_SETTLED = ("skip", "skipif", "xfail", "parametrize", "usefixtures")


def describe(item: pytest.Item) -> Json:
    xfail = compat.xfail_of(item)
    if xfail is not None:
        raises = xfail.raises if isinstance(xfail.raises, tuple) else filter(None, [xfail.raises])
        names = [(getattr(each, "__module__", ""), getattr(each, "__qualname__", "")) for each in raises]
        xfail = {"reason": str(xfail.reason), "strict": bool(xfail.strict), "raises": names}
    others = [(mark.name, mark.args, dict(mark.kwargs)) for mark in item.own_markers if mark.name not in _SETTLED]
    return {"xfail": xfail, "others": list(filter(_is_plain_data, others))}


def apply(item: pytest.Item, marks: Json) -> None:
    present = {mark.name for mark in item.own_markers}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the parent has warned of unknown marks
        for name, args, kwargs in marks["others"]:
            if name not in present:
                item.add_marker(getattr(pytest.mark, name).with_args(*args, **kwargs))
    xfail = marks["xfail"]
    raises = tuple(loaded_class(*name) for name in (xfail["raises"] if xfail else ()))
    if None in raises:  # such as a `RaisesGroup`, which only the rank's own copy of the mark can supply
        return
    for node in item.listchain():
        node.own_markers[:] = [mark for mark in node.own_markers if mark.name != "xfail"]
    if xfail is not None:
        item.add_marker(pytest.mark.xfail(**xfail | {"raises": raises or None}))


def _is_plain_data(mark: object) -> bool:
    try:
        json.dumps(mark)
    except (TypeError, ValueError):
        return False
    return True
