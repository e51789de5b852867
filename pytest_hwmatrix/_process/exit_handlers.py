"""Exit handlers in workers, which skip the interpreter's shutdown because it can hang in a vendor's runtime."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from pytest_hwmatrix._model.backends import BACKENDS

_VENDORS = {spec.module.partition(".")[0] for spec in BACKENDS.values() if spec.module}
_of_vendors: list[Callable[[], object]] = []


@contextlib.contextmanager
def noting_those_of_vendors() -> Iterator[None]:
    """Around a template's imports. Those handlers close what a fork has opened, so each fork needs them."""
    real_register = atexit.register

    def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if str(getattr(function, "__module__", "")).partition(".")[0] in _VENDORS:
            _of_vendors.append(functools.partial(function, *args, **kwargs))
        return real_register(function, *args, **kwargs)

    atexit.register = register
    try:
        yield
    finally:
        atexit.register = real_register


def forget_inherited() -> None:
    """The others would clean up what belongs to the template."""
    atexit._clear()
    for handler in _of_vendors:
        atexit.register(handler)


def run() -> None:
    atexit._run_exitfuncs()
