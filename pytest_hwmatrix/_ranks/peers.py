"""One test under torchrun, as one of its ranks sees it. No parent watches these ranks, so they watch each other."""

import contextlib
import dataclasses
import time
from collections.abc import Callable

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._ranks.results import Phase, RankResult
from pytest_hwmatrix._ranks.stopping import CHECK_INTERVAL, has_diverged, should_stop
from pytest_hwmatrix._ranks.watchdog import watchdog
from pytest_hwmatrix._torch.exchange import Exchange

#: Beyond a test's timeout, for the ranks to post their results.
ALLOWANCE = 10.0


class Peers:
    def __init__(self, exchange: Exchange, topic: str, device: str, timeout: Callable[[], float]) -> None:
        self._exchange, self._topic, self._timeout = exchange, topic, timeout
        self._own = RankResult(rank=exchange.job.rank, device=device)
        self._start = time.monotonic()
        self._diverged_at: float | None = None
        self._expired: float | None = None
        #: What this rank has told the others, if it was stopped.
        self._answer: Json | None = None

    def take(self, phase: Phase) -> None:
        self._own.phases.append(phase)
        if self._own.non_passes:
            self._exchange.post(f"{self._topic}/progress/{self._own.rank}", dataclasses.asdict(self._own))
            self._exchange.post(f"{self._topic}/has-progress", True)

    def watching(self, stop: BaseException, wake: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """Calls `wake`, and raises `stop` in the test, once it has timed out or can't pass any more."""

        def on_stop() -> None:
            self._answer = {"result": dataclasses.asdict(self._own), "expired": self._expired}
            self._exchange.post(f"{self._topic}/result/{self._own.rank}", self._answer)
            wake()

        self._own.started, self._start = True, time.monotonic()
        return watchdog(self._should_stop, on_stop, stop, self._timeout())

    def gather(self, group_state: dict[str, int | None] | None) -> tuple[list[RankResult], float | None]:
        """Every rank's result, and the limit that ran out, if one did."""
        self._own.finished, self._own.group_state = True, group_state
        own = self._answer or {"result": dataclasses.asdict(self._own), "expired": None}
        remaining = max(0.0, self._start + self._timeout() - time.monotonic())
        answers = self._exchange.gather(f"{self._topic}/result", own, remaining + ALLOWANCE)
        ranks = [_decoded(answer and answer["result"], rank) for rank, answer in enumerate(answers)]
        for rank, answer in zip(ranks, answers, strict=True):
            rank.death = None if answer else "stopped answering"
        return ranks, next((answer["expired"] for answer in answers if answer and answer["expired"]), None)

    def _should_stop(self, stack: str) -> bool:
        own, now = self._own, time.monotonic()
        own.stacks, own.unreported_seconds = stack, now - self._start - sum(phase.duration for phase in own.phases)
        if now - self._start >= self._timeout():
            self._expired = self._timeout()
            return True
        if not self._exchange.peek(f"{self._topic}/has-progress"):
            return False
        everyone = range(self._exchange.job.world_size)
        ranks = [_decoded(self._exchange.peek(f"{self._topic}/progress/{rank}"), rank) for rank in everyone]
        if not has_diverged(ranks):
            return False
        self._diverged_at = self._diverged_at or now
        return now - self._diverged_at >= CHECK_INTERVAL and should_stop(own, ranks, now - self._diverged_at)


def _decoded(result: Json | None, rank: int) -> RankResult:
    if result is None:
        return RankResult(rank=rank, device="unknown", started=True)
    return RankResult(**{**result, "phases": [Phase(**phase) for phase in result["phases"]]})
