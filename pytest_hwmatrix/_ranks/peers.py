"""One test under torchrun, as one of its ranks sees it. No parent watches these ranks, so they watch each other."""

import collections
import contextlib
import dataclasses
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._ranks.group import Exchange
from pytest_hwmatrix._ranks.results import Disagreement, Phase, RankResult, TeamResult
from pytest_hwmatrix._ranks.stopping import StopPolicy
from pytest_hwmatrix._system import DUMP_SIGNAL, signal_main_thread

#: Beyond a test's timeout, for the ranks to post their results.
ALLOWANCE = 10.0
_POLL = 0.4
# After this, the rank is beyond interrupting. It exits, and torchrun ends the job.
_LAST_CHANCE = 30.0
_SIGNAL = DUMP_SIGNAL or signal.SIGTERM


class Peers:
    def __init__(
        self, exchange: Exchange, topic: str, devices: Sequence[str], timeout: Callable[[], float], checks: bool
    ) -> None:
        """`devices` are those of all ranks. `checks` is whether their collectives must agree."""
        self._exchange, self._topic, self._timeout = exchange, topic, timeout
        self._own = RankResult(rank=exchange.job.rank, device=devices[exchange.job.rank])
        self._start = time.monotonic()
        self._expired: float | None = None
        self._disagreement: Disagreement | None = None
        #: What this rank has told the others, if it was stopped.
        self._answer: Json | None = None
        self.policy = StopPolicy(devices, checks_collectives=checks)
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
        disagreement = Disagreement(*found[0]) if found else self.policy.disagreement(is_last=True)
        return TeamResult(ranks, next(iter(timeouts), None), disagreement)

    def _final_word(self) -> Json:
        self._post_trail()
        return {"result": dataclasses.asdict(self._own), "expired": self._expired, "disagreement": self._disagreement}

    def _should_stop(self, stack: str) -> bool:
        own, now = self._own, time.monotonic()
        own.stacks, own.unreported_seconds = stack, now - self._start - sum(phase.duration for phase in own.phases)
        for is_asleep in self.policy.sleepers([own], lambda _: time.process_time(), lambda _: None).values():
            self.note("asleep", is_asleep)
        self._post_trail()
        self._read_trails()
        self.policy.note_wait(own)
        self._disagreement = self.policy.disagreement()
        if self._disagreement is not None:
            return True
        if now - self._start >= self._timeout():
            self._expired = self._timeout()
            return True
        if not self._exchange.peek(f"{self._topic}/has-progress"):
            return False
        everyone = range(self._exchange.job.world_size)
        ranks = [_decoded(self._exchange.peek(f"{self._topic}/progress/{rank}"), rank) for rank in everyone]
        return self.policy.is_hopeless([own], ranks, lambda _: None)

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
            self.policy.take(rank, events, is_last=is_last)


def _decoded(result: Json | None, rank: int) -> RankResult:
    if result is None:
        return RankResult(rank=rank, device="unknown", started=True)
    return RankResult(**{**result, "phases": [Phase(**phase) for phase in result["phases"]]})


@contextlib.contextmanager
def watchdog(
    should_stop: Callable[[str], bool],
    on_stop: Callable[[], None],
    interruption: BaseException,
    timeout: float,
    say: Callable[[str], None],
) -> Iterator[None]:
    """`should_stop` is given the main thread's stack. Then `interruption` is raised in the main thread."""
    done, main = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        __tracebackhide__ = True
        if not done.is_set() and _is_in_test(sys._getframe()):
            raise interruption

    def watch() -> None:
        while not should_stop(_stack_of(main)):
            if done.wait(_POLL):
                return
        on_stop()
        while not done.is_set():
            signal_main_thread(main, _SIGNAL)
            done.wait(5 * _POLL)

    previous = signal.signal(_SIGNAL, interrupt)
    thread = threading.Thread(target=watch, name="hwmatrix-watchdog", daemon=True)
    with last_resort(timeout, say):  # running already, since `on_stop` can hang too
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            signal.signal(_SIGNAL, previous or signal.SIG_DFL)


@contextlib.contextmanager
def last_resort(seconds: float, say: Callable[[str], None]) -> Iterator[None]:
    """The process exits if it is still inside well after that time."""
    main = threading.get_ident()

    def give_up() -> None:
        for line in ["this rank can't be interrupted, and exits.", *_stack_of(main).splitlines()]:
            say(line)
        os._exit(1)

    timer = threading.Timer(min(seconds + _LAST_CHANCE, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _is_in_test(frame: object) -> bool:
    """Between a test's phases, an exception would end the whole session."""
    phases = ("pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown")
    return any(each.f_code.co_name in phases for each, _ in traceback.walk_stack(frame))  # type: ignore[arg-type]


def _stack_of(thread: int) -> str:
    """In faulthandler's form."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return "".join(
        f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n' for frame, line in frames
    )
