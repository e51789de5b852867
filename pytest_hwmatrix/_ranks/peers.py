"""One test under torchrun, as one of its ranks sees it. No parent watches these ranks, so they watch each other."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._process.blame import is_asleep_in_torch
from pytest_hwmatrix._ranks.comparison import STANDSTILL, Comparison
from pytest_hwmatrix._ranks.results import Disagreement, Phase, RankResult, TeamResult
from pytest_hwmatrix._ranks.stopping import CHECK_INTERVAL, has_diverged, should_stop
from pytest_hwmatrix._ranks.watchdog import watchdog
from pytest_hwmatrix._torch.exchange import Exchange

#: Beyond a test's timeout, for the ranks to post their results.
ALLOWANCE = 10.0


class Peers:
    def __init__(
        self, exchange: Exchange, topic: str, devices: Sequence[str], timeout: Callable[[], float], checks: bool
    ) -> None:
        """`devices` are those of all ranks. `checks` is whether their collectives must agree."""
        self._exchange, self._topic, self._timeout, self._checks = exchange, topic, timeout, checks
        self._own = RankResult(rank=exchange.job.rank, device=devices[exchange.job.rank])
        self._start = self._last_call = self._last_swap = time.monotonic()
        self._cpu_seconds = (self._start, time.process_time())
        self._diverged_at: float | None = None
        self._expired: float | None = None
        self._disagreement: Disagreement | None = None
        #: What this rank has told the others, if it was stopped.
        self._answer: Json | None = None
        self.comparison = Comparison(devices)
        #: A trail goes to the others in numbered parts: what is not posted yet, and how many parts have come and gone.
        self._unposted: collections.deque[tuple[str, Any]] = collections.deque()
        self._posted, self._read = 0, [0] * len(devices)

    def take(self, phase: Phase) -> None:
        self._own.phases.append(phase)
        if self._own.non_passes:
            self._exchange.post(f"{self._topic}/progress/{self._own.rank}", dataclasses.asdict(self._own))
            self._exchange.post(f"{self._topic}/has-progress", True)

    def note(self, kind: str, content: Any) -> None:
        self._unposted.append((kind, content))

    def watching(
        self, stop: BaseException, wake: Callable[[], None], say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[None]:
        """Calls `wake`, and raises `stop` in the test, once it has timed out or can't pass any more."""

        def on_stop() -> None:
            self._answer = self._final_word()
            self._exchange.post(f"{self._topic}/result/{self._own.rank}", self._answer)
            wake()

        self._own.started, self._start = True, time.monotonic()
        return watchdog(self._should_stop, on_stop, stop, self._timeout(), say)

    def gather(self, group_state: dict[str, int | None] | None) -> TeamResult:
        self._own.finished, self._own.group_state = True, group_state
        remaining = max(0.0, self._start + self._timeout() - time.monotonic())
        answers = self._exchange.gather(
            f"{self._topic}/result", self._answer or self._final_word(), remaining + ALLOWANCE
        )
        ranks = [_decoded(answer and answer["result"], rank) for rank, answer in enumerate(answers)]
        for rank, answer in zip(ranks, answers, strict=True):
            rank.death = None if answer else "stopped answering"
        self._read_trails(is_last=True)
        timeouts, found = ([each[key] for each in answers if each and each[key]] for key in ("expired", "disagreement"))
        disagreement = Disagreement(*found[0]) if found else self._compare(silence=0)
        return TeamResult(ranks, next(iter(timeouts), None), disagreement)

    def _final_word(self) -> Json:
        self._post_trail()
        return {"result": dataclasses.asdict(self._own), "expired": self._expired, "disagreement": self._disagreement}

    def _should_stop(self, stack: str) -> bool:
        own, now = self._own, time.monotonic()
        own.stacks, own.unreported_seconds = stack, now - self._start - sum(phase.duration for phase in own.phases)
        if now - self._last_swap >= CHECK_INTERVAL / 2:
            self._last_swap = now
            self._post_trail()
            self._read_trails()
            self._note_sleep(stack, now)
            own.is_ahead, own.wait = self.comparison.is_ahead(own.rank), self.comparison.wait_of(own.rank)
            self._disagreement = self._compare(now - self._last_call)
        if self._disagreement is not None:
            return True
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

    def _note_sleep(self, stack: str, now: float) -> None:
        then, earlier = self._cpu_seconds
        if now - then >= STANDSTILL:
            self._cpu_seconds = (now, time.process_time())
            if then > self._last_call and self.comparison.has_unmet_calls(self._own.rank):
                self.note("asleep", is_asleep_in_torch(stack, (self._cpu_seconds[1] - earlier) / (now - then)))

    def _compare(self, silence: float) -> Disagreement | None:
        return self.comparison.disagreement(silence) if self._checks else None

    def _post_trail(self) -> None:
        if events := [self._unposted.popleft() for _ in range(len(self._unposted))]:
            self._exchange.post(f"{self._topic}/trail/{self._own.rank}/{self._posted}", events)
            self._posted += 1

    def _read_trails(self, *, is_last: bool = False) -> None:
        for rank in range(len(self._read)):
            events = []
            while part := self._exchange.peek(f"{self._topic}/trail/{rank}/{self._read[rank]}"):
                events += part
                self._read[rank] += 1
            if any(kind != "asleep" for kind, _ in events):
                self._last_call = time.monotonic()
            self.comparison.take(rank, events, is_last=is_last)


def _decoded(result: Json | None, rank: int) -> RankResult:
    if result is None:
        return RankResult(rank=rank, device="unknown", started=True)
    return RankResult(**{**result, "phases": [Phase(**phase) for phase in result["phases"]]})
