"""In the process that runs the tests: what their children have noted."""

import mmap
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_hwmatrix._model.files import Scratch
from pytest_hwmatrix._ranks.results import Disagreement, TrailReader
from pytest_hwmatrix._simulate import limits
from pytest_hwmatrix._simulate.children import EVENTS_FILE, FLAGS_FILE, HAS_NEWS, IS_USED, child, starting

if TYPE_CHECKING:
    from pytest_hwmatrix._simulate.children.deaths import Death
    from pytest_hwmatrix._simulate.children.jobs import Job


class Follower:
    """A child that outlives its test counts for the one that is running when it acts."""

    def __init__(self) -> None:
        self._scratch, self._pid = Scratch("children-"), os.getpid()
        self._events = TrailReader(self._scratch.path / EVENTS_FILE)
        with (self._scratch.path / FLAGS_FILE).open("w+b", buffering=0) as file:
            file.write(bytes(2 * HAS_NEWS))
            self._flags = mmap.mmap(file.fileno(), 0)
        self._jobs: dict[str, Job] = {}
        self._deaths: list[dict[str, Any]] = []
        self._started: list[subprocess.Popen[Any]] = []
        #: Those that the children have met since they were last taken.
        self.limits: list[str] = []
        starting.listeners.append(self._note_start)
        child.follow_children(str(self._scratch.path))

    def close(self) -> None:
        child.follow_children(None)
        starting.listeners.remove(self._note_start)
        for job in self._jobs.values():
            job.close()
        self._events.close()
        self._flags.close()
        self._scratch.close()

    def _note_start(self, process: "subprocess.Popen[Any]") -> None:
        self._started.append(process)

    def begin_test(self) -> None:
        if os.getpid() != self._pid:  # pytest-forked runs each test in a fork, which is then no child
            child.this.folder, child.this.own_folder, limits.forward = None, str(self._scratch.path), None
        self.read(has_failed=False)
        self._flags[IS_USED], self.limits = 0, []
        self.end_test()

    def end_test(self) -> None:
        self._deaths, self._started = [], []
        for name in [name for name, job in self._jobs.items() if job.is_over]:
            self._jobs.pop(name).close()

    def has_used_a_device(self) -> bool:
        return bool(self._flags[IS_USED])

    def read(self, *, has_failed: bool) -> Disagreement | None:
        if has_news := self._flags[HAS_NEWS]:
            self._flags[HAS_NEWS] = 0
        for kind, content in self._events.read() if has_news else ():
            if kind == "limit":
                self.limits.append(content)
            elif kind == "bypassed":
                limits.note_bypassed(content)
            elif kind == "death":
                self._deaths.append(content)
                self.limits += filter(None, [content["limit"]])
            elif kind == "job" and content[0] not in self._jobs:
                from pytest_hwmatrix._simulate.children.jobs import Job

                self._jobs[content[0]] = Job(Path(self._scratch.path, content[0]), content[1])
        found = [job.take_disagreement(has_failed=has_failed) for job in self._jobs.values()]
        return next(filter(None, found), None)

    def deaths_behind(self, error: BaseException, statement: Callable[[], str]) -> "list[Death]":
        if not self._deaths:
            return []
        from pytest_hwmatrix._simulate.children import deaths

        return deaths.behind(error, statement(), [deaths.Death(**each) for each in self._deaths], self._started)
