"""`torch.testing.assert_close` across devices, with the project's tolerances."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pytest_hwmatrix._torch.private import default_tolerances


class Tolerances(NamedTuple):
    """The tolerances that a project has configured, and where. None stands for torch's default."""

    rtol: float | None
    atol: float | None
    source: str


class _Leaf(NamedTuple):
    """Two values to compare, and the subscripts that lead to them in their containers."""

    path: str
    actual: Any
    expected: Any


def assert_close(
    backend_of: Callable[[str], str],
    tolerances_for: Callable[[str, str], Tolerances | None],
    actual: Any,
    expected: Any,
    **options: Any,
) -> None:
    """Assert that two values are close. Containers are walked, so that each tensor gets its own dtype's tolerance.

    `backend_of` takes a device type, and `tolerances_for` takes a backend and the name of a dtype.
    """
    __tracebackhide__ = True
    has_own_tolerance = options.get("rtol") is not None or options.get("atol") is not None
    for leaf in _leaves(actual, expected, ""):
        tensors = [value for value in (leaf.actual, leaf.expected) if isinstance(value, torch.Tensor)]
        device_type = next((tensor.device.type for tensor in tensors if not tensor.is_cpu), "cpu")
        backend = backend_of(device_type)
        # With check_dtype=False the less precise side decides, as it does in torch.
        dtype = max((tensor.dtype for tensor in tensors), key=default_tolerances, default=None)
        type_name = str(dtype).removeprefix("torch.") if dtype else type(leaf.actual).__name__

        settings = {"check_device": False, **options}
        source = "torch's defaults"
        if has_own_tolerance:
            source = "the arguments of this call"
        elif dtype is not None:
            tolerances = tolerances_for(backend, type_name)
            if tolerances is not None:
                settings |= _tolerances(tolerances, dtype)
                source = tolerances.source
        if settings.get("rtol") is not None:
            source += f" (rtol={settings['rtol']:g}, atol={settings.get('atol') or 0:g})"

        place = f", at {leaf.path}" if leaf.path else ""
        context = f"On backend {backend}, in {type_name}{place}, with the tolerance from {source}."
        settings["msg"] = functools.partial(_message, options.get("msg"), context)
        torch.testing.assert_close(leaf.actual, leaf.expected, **settings)


def _tolerances(tolerances: Tolerances, dtype: Any) -> dict[str, float]:
    """Return both tolerances, with torch's default for one that the project has left out."""
    rtol, atol = default_tolerances(dtype)
    return {
        "rtol": rtol if tolerances.rtol is None else tolerances.rtol,
        "atol": atol if tolerances.atol is None else tolerances.atol,
    }


def _leaves(actual: Any, expected: Any, path: str) -> list[_Leaf]:
    """Pair up the values in two containers. Containers that don't match are left whole, for torch to describe."""
    keys: Any
    if isinstance(actual, Mapping) and isinstance(expected, Mapping) and actual.keys() == expected.keys():
        keys = actual.keys()
    elif _is_sequence(actual) and _is_sequence(expected) and len(actual) == len(expected):
        keys = range(len(actual))
    else:
        return [_Leaf(path, actual, expected)]
    leaves = []
    for key in keys:
        leaves += _leaves(actual[key], expected[key], f"{path}[{key!r}]")
    return leaves


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _message(own: str | Callable[[str], str] | None, context: str, generated: str) -> str:
    """Return a failure's message: the caller's own `msg` or else torch's, followed by our context."""
    message = own(generated) if callable(own) else own or generated
    return f"{message}\n\n{context}"
