"""In a child that joins a process group: notes its collectives, and ends a deadlock.

The test's own process is waiting for the launcher, so a rank that has fallen asleep reads the others' trails itself.
"""

import collections
import contextlib
import functools
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pytest_hwmatrix._ranks.rank.observer import Observer
from pytest_hwmatrix._ranks.results import TrailWriter, is_asleep_in_torch, trail_path
from pytest_hwmatrix._simulate.children import SCRIPT_NAMES
from pytest_hwmatrix._simulate.children.jobs import Job
from pytest_hwmatrix._torch import private

_INTERVAL = 0.5
#: How many groups this process has joined. A store may serve several in turn.
_joined: collections.Counter[int] = collections.Counter()


@functools.cache
def _observer() -> Observer:
    return Observer(0, 0)


def join(folder: str, store: Any, rank: int, size: int) -> tuple[str, Callable[[bool], None]]:
    """While the group's store is sure to be there. Returns the job's name, and what to call on leaving it."""
    _joined[os.getpid()] += 1
    name = store.compare_set(f"hwmatrix/job/{_joined[os.getpid()]}", "", uuid.uuid4().hex).decode()
    place = Path(folder, name)
    place.mkdir(exist_ok=True)
    member = _Member(place, rank, size)
    _observer().move_to(rank, size, member.note)
    threading.Thread(target=member.watch, name="hwmatrix-watchdog", daemon=True).start()
    return name, member.leave


class _Member:
    def __init__(self, folder: Path, rank: int, size: int) -> None:
        self._folder, self._rank, self._size = folder, rank, size
        self._trail = TrailWriter(trail_path(folder, rank))
        self._trail.note("joined", os.getpid())
        self._calls, self._has_left = 0, threading.Event()

    def note(self, kind: str, content: Any) -> None:
        if kind == "call" and "dtype" in content:
            device = "cpu" if content["library"] == "gloo" else f"cuda:{torch.cuda.current_device()}"
            self._trail.note("device", device)
        if kind == "call" and (script := _place_in_script()) not in (None, (content["path"], content["line"])):
            content |= {"script": script}
        self._calls += 1
        self._trail.note(kind, content)

    def leave(self, has_failed: bool) -> None:
        self._has_left.set()
        if has_failed:
            self._trail.note("phase", {"when": "call", "passed": False})
        self._trail.note("exit")

    def watch(self) -> None:
        with contextlib.ExitStack() as opened:
            job, was_asleep, calls, cpu_seconds = None, False, self._calls, time.process_time()
            while not self._has_left.wait(_INTERVAL) and self._folder.is_dir():
                share = (time.process_time() - cpu_seconds) / _INTERVAL
                is_asleep = calls == self._calls and is_asleep_in_torch(_main_stack(), share)
                if is_asleep or was_asleep:
                    self._trail.note("asleep", is_asleep)
                if is_asleep:
                    job = job or opened.enter_context(contextlib.closing(Job(self._folder, self._size)))
                    if self._ends_deadlock(job):
                        return
                was_asleep, calls, cpu_seconds = is_asleep, self._calls, time.process_time()

    def _ends_deadlock(self, job: Job) -> bool:
        """Its collectives raise, since killing a pool's worker would make the pool wait for ever."""
        job.read()
        if (found := job.found or job.policy.disagreement()) is None:
            return False
        self._trail.note("disagreement", found)
        private.abort_groups()
        return True


def _place_in_script() -> tuple[str, int] | None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).startswith("_pytest."):  # a fork has its test's frames
            break
        if frame.f_globals.get("__name__") in SCRIPT_NAMES and os.path.isfile(frame.f_code.co_filename):
            return os.path.abspath(frame.f_code.co_filename), line
    return None


def _main_stack() -> str:
    """As faulthandler would write it."""
    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    return "\n".join(f'File "{each.f_code.co_filename}", line {line} in {each.f_code.co_name}' for each, line in frames)
