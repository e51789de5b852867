"""A job: children of a test that share a process group. The watcher of our own ranks reads their event logs too."""

from pathlib import Path

from psutil import pid_exists  # bound now, since a test may mock it

from pytest_hwmatrix._ranks.event_log import EventReader
from pytest_hwmatrix._ranks.links import Link
from pytest_hwmatrix._ranks.protocol import Event, PhaseEnded
from pytest_hwmatrix._ranks.results import Disagreement
from pytest_hwmatrix._ranks.side_by_side import WAY_OUT
from pytest_hwmatrix._ranks.watcher import Watcher, WatchOptions


class LogLink(Link):
    """The watcher's link to ranks that somebody else has started. It owns none of them, and only reads their logs."""

    def __init__(self, folder: Path, size: int) -> None:
        self._logs = [EventReader(folder, rank) for rank in range(size)]

    def read(self, rank: int) -> list[Event]:
        return self._logs[rank].new_events()

    def close(self) -> None:
        for log in self._logs:
            log.close()


class Job:
    """A job as the test's own process sees it. That process is busy with the test, so it looks only between phases."""

    def __init__(self, folder: Path, size: int) -> None:
        self._link = LogLink(folder, size)
        devices = ["cpu"] * size  # until each rank's `UsesDevice` event says better
        self._watcher = Watcher(self._link, devices, WatchOptions())

    @property
    def is_over(self) -> bool:
        """Say whether all ranks that have joined are gone. One that was killed could not say so itself."""
        joined = [rank for rank in self._watcher.ranks if rank.pid is not None]
        pids_in_group = [rank.pid for rank in joined if not rank.finished]
        return bool(joined) and not any(map(pid_exists, filter(None, pids_in_group)))

    def take_disagreement(self, *, has_failed: bool) -> Disagreement | None:
        """Return how the ranks' calls disagree, once.

        A rank may be meant to exit without making a call, so that counts only to explain a test that `has_failed`.
        """
        self._watcher.read(is_last=True)
        if has_failed:
            # The comparison blames a rank for a missing call only after its teardown, and a script has no phases.
            for rank in self._watcher.ranks:
                if rank.finished:
                    self._watcher.handle(rank, [PhaseEnded("teardown", passed=True)], is_last=True)
        disagreement = self._watcher.disagreement(is_last=True)
        if disagreement is None:
            return None
        self._watcher.forget_calls()  # a pool may go on to serve other tests
        # That advice names an argument of hw_distributed, which does not apply to children.
        return disagreement._replace(text=disagreement.text.removesuffix(f"\n{WAY_OUT}"))

    def close(self) -> None:
        self._link.close()
