"""Frees the tensors that a failed test's traceback keeps alive."""

import gc
import inspect
import sys
import traceback

from pytest_hwmatrix._model.errors import members_of

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LAST_EXCEPTION = ("last_type", "last_value", "last_traceback", "last_exc")


def clear(error: BaseException) -> None:
    """Empties the frames of a failure and of all that is chained to it."""
    for name in _LAST_EXCEPTION:
        vars(sys).pop(name, None)
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        each = waiting.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            waiting += [each.__cause__, each.__context__, *members_of(each)]
            for frame, _ in traceback.walk_tb(each.__traceback__):
                # Clearing a suspended generator would close it, and with it perhaps a fixture.
                if not frame.f_code.co_flags & _RESUMABLE:
                    try:
                        frame.clear()
                        frame.f_locals  # noqa: B018 - before Python 3.13, this refreshes a copy of the variables
                    except RuntimeError:
                        continue  # it is still running
    if "torch" in sys.modules:
        gc.collect()
