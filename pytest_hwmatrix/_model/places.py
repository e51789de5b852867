"""Where a test has failed: in which line of the project's own code, and who raised the exception."""

import functools
import opcode
import os
import traceback
from collections.abc import Iterable
from pathlib import Path

_OURS = Path(__file__).parents[1]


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
