"""The processes that run a distributed or isolated test, and may go on to run the next."""

import time
from collections.abc import Sequence
from pathlib import Path

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._process.child import Child, stop_all, wait_for_any
from pytest_hwmatrix._ranks.console import Console
from pytest_hwmatrix._ranks.results import TeamResult, are_in_step
from pytest_hwmatrix._ranks.stopping import has_diverged
from pytest_hwmatrix._ranks.trail import TrailReader, trail_path
from pytest_hwmatrix._ranks.watch import Terms, Watch

_TEARDOWN_TIMEOUT = 60.0
# After a fault, a fixture's teardown may wait for a rank that is gone.
_TEARDOWN_TIMEOUT_AFTER_FAULT = 3.0


class Team:
    def __init__(self, children: Sequence[Child], devices: Sequence[str], folder: Path) -> None:
        self._children = list(children)
        self._devices = list(devices)
        self._trails = [TrailReader(trail_path(folder, rank)) for rank in range(len(children))]
        self._idle = list(children)
        #: False after anything that could make the next test's result wrong.
        self.is_reusable = True
        #: All ranks are there and in step, so that their fixtures can still use the group.
        self.is_in_step = True
        #: Once it is closed: a failing exit status that a rank's session has ended with, and what that printed.
        self.verdict: tuple[int, str] | None = None

    def is_ready(self) -> bool:
        for child in self._children:
            child.poll()
        return self.is_reusable and not any(child.ended for child in self._children)

    def run(self, job: Json, terms: Terms, console: Console) -> TeamResult:
        self.is_reusable, self.is_in_step, self._idle = False, False, []
        for trail in self._trails:
            trail.restart()
        watch = Watch(self._children, self._devices, self._trails, terms, console)
        for child in self._children:
            child.channel.send(do="run", **job)
        result = watch.run()
        self._idle = [child for child, rank in zip(self._children, result.ranks, strict=True) if rank.finished]
        self.is_in_step = are_in_step(result.ranks) and watch.comparison.is_in_step
        # A single process has nobody to fall out of step with.
        self.is_reusable = self.is_in_step and (len(result.ranks) == 1 or not has_diverged(result.ranks))
        stop_all(child for child in self._children if child not in self._idle)
        return result

    def tear_down_to(self, keep: int) -> list[str]:
        """Tear down the fixtures of all but that many of the last test's parents. Returns the errors."""
        errors = self._order({"do": "tear down", "keep": keep})
        self.is_reusable = self.is_reusable and not errors
        return errors

    def close(self, *, quickly: bool = False) -> list[str]:
        """Tear down the ranks' remaining fixtures and end them. Returns the errors of that teardown."""
        self.is_in_step = self.is_in_step and not quickly
        try:
            return self._order({"do": "close", "keep": 0, "in_step": self.is_in_step})
        finally:
            self.is_reusable, self._idle = False, []
            stop_all(self._children)
            for trail in self._trails:
                trail.close()

    def _order(self, order: Json) -> list[str]:
        waiting = list(self._idle)
        errors: list[str] = []
        lost: list[str] = []
        deadline = time.monotonic() + (_TEARDOWN_TIMEOUT if self.is_in_step else _TEARDOWN_TIMEOUT_AFTER_FAULT)
        for child in waiting:
            child.channel.send(**order)
        while waiting and time.monotonic() < deadline:
            wait_for_any(waiting, deadline)
            for child in list(waiting):
                answers = child.poll()
                if answers or child.ended:
                    waiting.remove(child)
                    if answers and answers[0]["exit_status"]:
                        self.verdict = (answers[0]["exit_status"], child.new_stdout() + child.new_stderr())
                    if error := answers[0]["error"] if answers else child.ending():
                        is_own = answers and not answers[0]["lost_peer"]
                        (errors if is_own else lost).append(f"rank {self._children.index(child)}: {error}")
                        deadline = min(deadline, time.monotonic() + _TEARDOWN_TIMEOUT_AFTER_FAULT)
        lost += [f"rank {self._children.index(child)}: did not finish in time" for child in waiting]
        # After a fault that has been reported, only a fixture's own error is news.
        errors = errors or (lost if self.is_in_step else [])
        self.is_in_step = self.is_in_step and not errors
        self._idle = [child for child in self._idle if child not in waiting and not child.ended]
        return errors
