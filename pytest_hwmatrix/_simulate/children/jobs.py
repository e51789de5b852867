"""The trails of children that share a process group, put through the comparison that our own ranks get."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from psutil import pid_exists  # bound now, since a test may mock it

from pytest_hwmatrix._ranks.calls import WAY_OUT
from pytest_hwmatrix._ranks.results import Disagreement, TrailReader, trail_path
from pytest_hwmatrix._ranks.stopping import StopPolicy

_ENDED = ("phase", {"when": "teardown", "passed": True})


class Job:
    def __init__(self, folder: Path, size: int) -> None:
        self._trails = [TrailReader(trail_path(folder, rank)) for rank in range(size)]
        self._devices = ["cpu"] * size
        self._exited: set[int] = set()
        self._pids: dict[int, int] = {}
        #: What a rank has found, which then stopped the others.
        self.found: Disagreement | None = None
        self.policy = StopPolicy(self._devices)

    @property
    def is_over(self) -> bool:
        """A rank that was killed has noted nothing."""
        return bool(self._pids) and not any(
            pid_exists(pid) for rank, pid in self._pids.items() if rank not in self._exited
        )

    def read(self) -> None:
        for rank, trail in enumerate(self._trails):
            events = trail.read()
            self._look_through(rank, events)
            self.policy.take(rank, events)

    def _look_through(self, rank: int, events: Sequence[Any]) -> None:
        for kind, content in events:
            if kind == "device":
                self._devices[rank] = content
            elif kind == "joined":
                self._pids[rank] = content
            elif kind == "exit":
                self._exited.add(rank)
            elif kind == "disagreement":
                self.found = self.found or Disagreement(*content)

    def take_disagreement(self, *, has_failed: bool) -> Disagreement | None:
        """A rank that just exits may be meant to, so that only explains a failure."""
        self.read()
        for rank in range(len(self._trails)):
            self.policy.take(rank, [_ENDED] if has_failed and rank in self._exited else [], is_last=True)
        found, self.found = self.found or self.policy.disagreement(is_last=True), None
        if found is not None:  # a pool may go on to serve other tests
            self.policy = StopPolicy(self._devices)
        return found and found._replace(text=found.text.removesuffix(f"\n{WAY_OUT}"))

    def close(self) -> None:
        for trail in self._trails:
            trail.close()
