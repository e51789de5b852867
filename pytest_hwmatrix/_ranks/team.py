"""The processes that run a distributed or isolated test, and may go on to run the next."""

import math
import time
from collections.abc import Sequence

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._process.blame import tells_of_lost_peer
from pytest_hwmatrix._process.channel import Message
from pytest_hwmatrix._process.child import Child, dump_stacks, stop_all, wait_for_any
from pytest_hwmatrix._ranks.results import Phase, RankResult, are_in_step
from pytest_hwmatrix._ranks.stopping import CHECK_INTERVAL, has_diverged, should_stop

_TEARDOWN_TIMEOUT = 60.0
# After a fault, a fixture's teardown may wait for a rank that is gone.
_TEARDOWN_TIMEOUT_AFTER_FAULT = 3.0
_LONGEST_WAIT = 3600.0


class Team:
    def __init__(self, children: Sequence[Child], devices: Sequence[str]) -> None:
        self._children = list(children)
        self._devices = list(devices)
        self._idle = list(children)
        #: False after anything that could make the next test's result wrong.
        self.is_reusable = True
        #: All ranks are there and in step, so that their fixtures can still use the group.
        self._in_step = True

    def is_ready(self) -> bool:
        for child in self._children:
            child.poll()
        return self.is_reusable and not any(child.ended for child in self._children)

    def run(self, job: Json, timeout: float | None, start_up: float) -> tuple[list[RankResult], float | None]:
        """`start_up` bounds the imports, the rendezvous and collection. `timeout` counts from there.

        Also returns the limit that ran out, if one did.
        """
        self.is_reusable, self._in_step, self._idle = False, False, []
        ranks = [RankResult(rank=rank, device=device) for rank, device in enumerate(self._devices)]
        for child in self._children:
            child.channel.send(do="run", **job)
        expired = _Watch(self._children, ranks, timeout, start_up).run()
        self._idle = [child for child, rank in zip(self._children, ranks, strict=True) if rank.finished]
        for child, rank in zip(self._children, ranks, strict=True):
            rank.stdout, rank.stderr = child.new_stdout(), child.new_stderr()
        self._in_step = are_in_step(ranks)
        # A single process has nobody to fall out of step with.
        self.is_reusable = self._in_step and (len(ranks) == 1 or not has_diverged(ranks))
        stop_all(child for child in self._children if child not in self._idle)
        return ranks, expired

    def tear_down_to(self, keep: int) -> list[str]:
        """Tear down the fixtures of all but that many of the last test's parents. Returns the errors."""
        errors = self._order({"do": "tear down", "keep": keep})
        self.is_reusable = self.is_reusable and not errors
        return errors

    def close(self, *, quickly: bool = False) -> list[str]:
        """Tear down the ranks' remaining fixtures and end them. Returns the errors of that teardown."""
        self._in_step = self._in_step and not quickly
        try:
            return self._order({"do": "close", "keep": 0})
        finally:
            self.is_reusable, self._idle = False, []
            stop_all(self._children)

    def _order(self, order: Json) -> list[str]:
        waiting = list(self._idle)
        errors: list[str] = []
        lost: list[str] = []
        deadline = time.monotonic() + (_TEARDOWN_TIMEOUT if self._in_step else _TEARDOWN_TIMEOUT_AFTER_FAULT)
        for child in waiting:
            child.channel.send(**order)
        while waiting and time.monotonic() < deadline:
            wait_for_any(waiting, deadline)
            for child in list(waiting):
                answers = child.poll()
                if answers or child.ended:
                    waiting.remove(child)
                    if error := answers[0]["error"] if answers else child.ending():
                        is_own = answers and not tells_of_lost_peer(error)
                        (errors if is_own else lost).append(f"rank {self._children.index(child)}: {error}")
                        deadline = min(deadline, time.monotonic() + _TEARDOWN_TIMEOUT_AFTER_FAULT)
        lost += [f"rank {self._children.index(child)}: did not finish in time" for child in waiting]
        # After a fault that has been reported, only a fixture's own error is news.
        errors = errors or (lost if self._in_step else [])
        self._in_step = self._in_step and not errors
        self._idle = [child for child in self._idle if child not in waiting and not child.ended]
        return errors


class _Watch:
    def __init__(self, children: list[Child], ranks: list[RankResult], timeout: float | None, start_up: float) -> None:
        self._pairs = list(zip(children, ranks, strict=True))
        self._ranks = ranks
        self._timeout = timeout
        #: When each rank last said something.
        self._heard = [time.monotonic()] * len(ranks)
        #: (deadline, the limit that it stands for), by who set it.
        self._limits = {"start-up": (time.monotonic() + start_up, start_up)}

    def run(self) -> float | None:
        diverged_at, next_check = None, math.inf
        while running := [(child, rank) for child, rank in self._pairs if not rank.finished and rank.death is None]:
            deadline, limit = min(self._limits.values(), default=(math.inf, math.inf))
            now = time.monotonic()
            if now >= min(deadline, next_check):
                for (_, rank), stacks in zip(running, dump_stacks([child for child, _ in running]), strict=True):
                    rank.stacks = stacks
                self._poll()
                if now >= deadline:
                    return limit if any(not rank.finished for rank in self._ranks) else None
                waited = now - (diverged_at or now)
                if has_diverged(self._ranks) and all(should_stop(rank, self._ranks, waited) for _, rank in running):
                    return None
                next_check = time.monotonic() + CHECK_INTERVAL
                continue
            wait_for_any([child for child, _ in running], min(deadline, next_check, now + _LONGEST_WAIT))
            self._poll()
            if diverged_at is None and has_diverged(self._ranks):
                diverged_at = time.monotonic()
                next_check = diverged_at + CHECK_INTERVAL
        return None

    def _poll(self) -> None:
        for child, rank in self._pairs:
            for message in child.poll():
                self._take(rank, message)
                self._heard[rank.rank] = time.monotonic()
            if rank.death is None:
                rank.unreported_seconds = time.monotonic() - self._heard[rank.rank]
            if child.ended and not rank.finished and rank.death is None:
                rank.death, rank.died_at, rank.stacks = child.ending(), time.time(), child.new_stacks()
        if "start-up" in self._limits and all(rank.started for rank in self._ranks):
            del self._limits["start-up"]
            self._limit("marker", self._timeout)

    def _take(self, rank: RankResult, message: Message) -> None:
        match message["event"]:
            case "started":
                rank.started = True
            case "timeout":
                self._limit("pytest-timeout", message["seconds"])
            case "phase":
                rank.phases.append(Phase(**message["phase"]))
            case "finished":
                rank.finished, rank.warnings, rank.group_state = True, message["warnings"], message["group_state"]

    def _limit(self, source: str, seconds: float | None) -> None:
        if seconds:
            self._limits[source] = (time.monotonic() + seconds, seconds)
