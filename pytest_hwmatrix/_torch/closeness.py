"""`torch.testing.assert_close` across devices, with the project's tolerances."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pytest_hwmatrix._torch.private import default_tolerances


class Limits(NamedTuple):
    rtol: float | None
    atol: float | None
    source: str


def assert_close(
    backend_of: Callable[[str], str],
    limits_for: Callable[[str, str], Limits | None],
    actual: Any,
    expected: Any,
    **options: Any,
) -> None:
    """Containers are walked, so that each tensor gets the tolerance of its own dtype."""
    __tracebackhide__ = True
    for path, one, other in _leaves(actual, expected, ""):
        tensors = [value for value in (one, other) if isinstance(value, torch.Tensor)]
        backend = backend_of(next((tensor.device.type for tensor in tensors if not tensor.is_cpu), "cpu"))
        # With check_dtype=False the less precise side decides, as it does in torch.
        dtype = max((tensor.dtype for tensor in tensors), key=default_tolerances, default=None)
        name = str(dtype).removeprefix("torch.") if dtype else type(one).__name__
        settings, source = {"check_device": False, **options}, "torch's defaults"
        if options.get("rtol") is not None or options.get("atol") is not None:
            source = "the arguments of this call"
        elif dtype is not None and (limits := _configured(limits_for(backend, name), dtype)):
            settings |= {"rtol": limits.rtol, "atol": limits.atol}
            source = limits.source
        if settings.get("rtol") is not None:
            source += f" (rtol={settings['rtol']:g}, atol={settings.get('atol') or 0:g})"
        context = f"On backend {backend}, in {name}{path and f', at {path}'}, with the tolerance from {source}."
        settings["msg"] = functools.partial(_message, options.get("msg"), context)
        torch.testing.assert_close(one, other, **settings)


def _configured(limits: Limits | None, dtype: Any) -> Limits | None:
    if limits is None:
        return None
    rtol, atol = default_tolerances(dtype)
    return Limits(
        rtol if limits.rtol is None else limits.rtol, atol if limits.atol is None else limits.atol, limits.source
    )


def _leaves(actual: Any, expected: Any, path: str) -> list[tuple[str, Any, Any]]:
    """Containers that don't match are left whole, for torch to describe."""
    keys: Any = None
    if isinstance(actual, Mapping) and isinstance(expected, Mapping) and actual.keys() == expected.keys():
        keys = actual.keys()
    elif all(isinstance(side, Sequence) and not isinstance(side, str | bytes) for side in (actual, expected)):
        keys = range(len(actual)) if len(actual) == len(expected) else None
    if keys is None:
        return [(path, actual, expected)]
    return [leaf for key in keys for leaf in _leaves(actual[key], expected[key], f"{path}[{key!r}]")]


def _message(own: str | Callable[[str], str] | None, context: str, generated: str) -> str:
    return f"{own(generated) if callable(own) else own or generated}\n\n{context}"
