"""In the process that runs the tests: reads what it and its children have logged."""

import contextlib
import mmap
from collections.abc import Iterator
from os import getpid  # bound now, like `pid_exists`, since a test may mock it

from psutil import pid_exists

from pytest_hwmatrix._model.files import Scratch
from pytest_hwmatrix._process.channel import from_json
from pytest_hwmatrix._ranks.event_log import LineReader
from pytest_hwmatrix._ranks.results import Disagreement
from pytest_hwmatrix._simulate.children import LOG_FILE, USE_FILE, in_child, launchers
from pytest_hwmatrix._simulate.children.jobs import Job
from pytest_hwmatrix._simulate.record import Record


class Follower:
    """Keeps the running test's record. A child that outlives its test counts for the one that runs when it acts."""

    def __init__(self) -> None:
        self._pid = getpid()
        self._resources = contextlib.ExitStack()
        self._folder = self._resources.enter_context(contextlib.closing(Scratch("children-"))).path
        self._log = self._resources.enter_context(contextlib.closing(LineReader(self._folder / LOG_FILE)))
        with (self._folder / USE_FILE).open("w+b", buffering=0) as file:
            file.write(bytes(8))
            self._is_used = self._resources.enter_context(mmap.mmap(file.fileno(), 0))
        self._resources.enter_context(in_child.following_children(str(self._folder)))
        self._jobs: dict[str, Job] = {}
        self.record = Record(self._pid)
        #: The records of the wider fixtures that are being set up.
        self._copies: list[Record] = []

    def close(self) -> None:
        for job in self._jobs.values():
            job.close()
        self._resources.close()

    def begin_test(self) -> None:
        """Start a new record. What was logged on import, or for an earlier test's fixture, is not this test's."""
        if getpid() != self._pid:
            in_child.stop_being_a_child()
        self.take_disagreement(has_failed=False)  # it is dropped, since it is not this test's
        self._is_used[0] = 0
        self.end_test()  # this makes the new record

    def end_test(self) -> None:
        """Drop the test's record, and forget the children and the jobs that have ended."""
        self.record = Record(getpid())
        launchers.forget_children(pid_exists)
        ended_jobs = [name for name, job in self._jobs.items() if job.is_over]
        for name in ended_jobs:
            self._jobs.pop(name).close()

    def has_used_a_device(self) -> bool:
        return bool(self._is_used[0])

    @contextlib.contextmanager
    def copying(self) -> Iterator[Record]:
        """Keep what is logged during the block in a record of its own too."""
        self.read_log()
        copy = Record(getpid())
        self._copies.append(copy)
        try:
            yield copy
        finally:
            self.read_log()
            self._copies.remove(copy)

    def take_disagreement(self, *, has_failed: bool) -> Disagreement | None:
        """Bring the record up to date, and return how the children's collectives disagree, once."""
        self.read_log()
        disagreements = [job.take_disagreement(has_failed=has_failed) for job in self._jobs.values()]
        return next(filter(None, disagreements), None)

    def read_log(self) -> None:
        """Add the new entries of the simulation's log to the records, and start following the jobs that it names."""
        for line in self._log.new_lines():
            kind, pid, content = from_json(line)
            if kind == "job":
                name, size = content
                self._follow_job(name, size)
            else:
                for record in (self.record, *self._copies):
                    record.add(kind, pid, content)

    def _follow_job(self, name: str, size: int) -> None:
        if name not in self._jobs:  # each of its ranks announces it
            self._jobs[name] = Job(self._folder / name, size)
