"""Which line of the project's own code has led to a call."""

import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = str(Path(__file__).parents[1]) + os.sep
_INSTALLED = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), _OURS, "<")


def is_installed(path: str) -> bool:
    return path.startswith((*_INSTALLED, _TORCH))


def _frames() -> Iterator[tuple[FrameType, int]]:
    yield from traceback.walk_stack(sys._getframe(1))
    # A thread of torch's own works for the main one.
    yield from traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])


def caller() -> tuple[str, int, list[str]]:
    """The path and line, or else a library's; and the functions of `torch.distributed` on the way, innermost first."""
    passed: list[str] = []
    in_library = None
    for frame, line in _frames():
        path = frame.f_code.co_filename
        if not is_installed(path):
            return path, line, passed
        if path.endswith("distributed_c10d.py"):
            passed.append(frame.f_code.co_name)
        elif in_library is None and not path.startswith((_OURS, _TORCH)):
            in_library = (path, line)
    return *(in_library or ("", 0)), passed
