"""The errors that the user can correct, and where an exception has come from."""

import functools
import opcode
import os
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_OURS = Path(__file__).parents[1]


class InputError(ValueError):
    """A bad option, marker or file. The message is complete, so callers show it without a traceback."""


class IncompatibleError(InputError):
    """A private name of another package is gone, or no longer does what it did."""

    def __init__(self, needed: str, package: str) -> None:
        from importlib.metadata import version

        super().__init__(
            f"pytest-hwmatrix {version('pytest-hwmatrix')} needs {needed}, and {package} {version(package)} does not "
            f"have that. Upgrade pytest-hwmatrix, or go back to an earlier {package}."
        )


def private_attribute(owner: Any, path: str, package: str) -> Any:
    """`owner.path`, where `path` may have dots, and `package` is the distribution that may drop it."""
    found = owner
    try:
        for name in path.split("."):
            found = getattr(found, name)
    except AttributeError:
        raise IncompatibleError(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}", package) from None
    return found


def members_of(error: BaseException) -> tuple[BaseException, ...]:
    """Of an exception group, which Python 3.10 has only as a backport. Empty for any other exception."""
    return tuple(getattr(error, "exceptions", ())) if type(error).__name__.endswith("ExceptionGroup") else ()


def did_you_mean(name: str, choices: "list[str]") -> str:
    """A suggestion to append to an error about a misspelt name."""
    import difflib

    nearest = difflib.get_close_matches(name, choices, n=1, cutoff=0.5)
    return f"did you mean {nearest[0]!r}?" if nearest else "none has a name like it."


def last_own_place(frames: Iterable[tuple[str, int]], root: Path) -> str | None:
    """`frames` are (path, line), outermost first."""
    places = [f"{own}:{line}" for path, line in frames if (own := _within_project(path, root))]
    return places[-1] if places else None


def modules_passed_by(error: BaseException) -> list[str]:
    """Of each frame in its traceback, outermost first."""
    return [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]


def is_raised_by_torch(error: BaseException) -> bool:
    """By torch's Python, or by compiled code. No `raise` or `assert` of anybody else has worded it."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    is_statement = opcode.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return not is_statement or modules_passed_by(error)[-1].partition(".")[0] == "torch"


@functools.cache
def _within_project(path: str, root: Path) -> str | None:
    """A virtual environment often lies within the root too."""
    file = Path(os.path.normpath(root / path))
    if not file.is_relative_to(root) or file.is_relative_to(_OURS) or not path or path.startswith("<"):
        return None
    inner = file.relative_to(root)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(inner.parts)
    return inner.as_posix() if not is_installed and os.path.isfile(file) else None
