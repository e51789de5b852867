"""Under `torchrun -m pytest`: tests run on the ranks that exist, which watch each other and agree on every result."""

import collections
import contextlib
import dataclasses
import functools
import gc
import math
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch

from pytest_hwmatrix import _compat
from pytest_hwmatrix._compat import say
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Rank
from pytest_hwmatrix._model.secret_watch import for_the_report
from pytest_hwmatrix._process.environment import spare_port
from pytest_hwmatrix._ranks import group
from pytest_hwmatrix._ranks.group import Exchange
from pytest_hwmatrix._ranks.owner.launcher import launcher_of
from pytest_hwmatrix._ranks.rank import observer, runner
from pytest_hwmatrix._ranks.rank.runner import TestInRank, failed_to_start
from pytest_hwmatrix._ranks.replay import Replay
from pytest_hwmatrix._ranks.results import Disagreement, Phase, RankResult, TeamResult, are_in_step
from pytest_hwmatrix._ranks.stopping import StopPolicy, has_diverged
from pytest_hwmatrix._stash import TIMER
from pytest_hwmatrix._state import CASE, Case, Context, case_of
from pytest_hwmatrix._system import DUMP_SIGNAL, signal_main_thread
from pytest_hwmatrix._torch import devices, private
from pytest_hwmatrix._vendors.lookup import vendor_of

_RANKS = pytest.StashKey["TorchrunRanks"]()
#: Beyond a test's timeout, for the ranks to post their results.
ALLOWANCE = 10.0
_POLL = 0.4
# After this, the rank is beyond interrupting. It exits, and torchrun ends the job.
_LAST_CHANCE = 30.0
_SIGNAL = DUMP_SIGNAL or signal.SIGTERM


def torchrun_ranks(context: Context) -> "TorchrunRanks":
    """The first call meets the job's other processes."""
    if _RANKS not in context.config.stash:
        context.config.stash[_RANKS] = TorchrunRanks(context)
    return context.config.stash[_RANKS]


class _MeetingPoint(NamedTuple):
    devices: list[str]
    shared_path: Path
    #: Free on rank 0's machine.
    port: int


class TorchrunRanks:
    def __init__(self, context: Context) -> None:
        assert context.torchrun is not None
        self._context, self._job = context, context.torchrun
        self._new_folder = launcher_of(context.config, context.settings).new_folder
        # Ranks also run the suite's other tests, each at its own pace.
        self._wait = context.settings.lock_timeout
        self.exchange = Exchange(self._job, self._wait)
        self._say = functools.partial(say, context.config, after_dots=True)
        self._group: Any = None
        #: The backend and the library of the default group, while there may be one.
        self._kind: tuple[str, str] | None = None
        #: Otherwise a conftest file has, and the other tests expect it.
        self._made_the_group = False
        #: Of the tests that every rank can run.
        self._position: dict[str, int] = {}
        #: Of those that only some can.
        self._problems: dict[str, str] = {}
        context.config.add_cleanup(self._leave)

    def agree_on_order(self, items: list[pytest.Item]) -> None:
        """The shared tests come first, so that no other sees their group, and in rank 0's order, shuffled or not."""
        cases = {item.nodeid: case for item in items if (case := case_of(item)) and case.is_distributed}
        own = {nodeid: case.verdict.reason for nodeid, case in cases.items()}
        answers = [answer or {} for answer in self.exchange.gather("order", own, self._wait)]
        for nodeid in own:
            reasons = [answer.get(nodeid, "it has not collected it; run `hwmatrix show` there") for answer in answers]
            if any(reasons) and not all(reasons):
                self._problems[nodeid] = _by_rank(reasons)
        shared = [nodeid for nodeid in answers[0] if all(answer.get(nodeid, "") is None for answer in answers)]
        self._position = {nodeid: position for position, nodeid in enumerate(shared)}
        items.sort(key=lambda item: self._position.get(item.nodeid, math.inf))

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> Replay | None:
        """None if no rank can run the test, and for the smoke test, which starts ranks of its own."""
        case = item.stash[CASE]
        if item.nodeid in self._problems:
            return _refusal(item, self._problems[item.nodeid])
        if item.nodeid not in self._position or case.is_smoke or item.config.getoption("setuponly", False):
            return None
        topic = self.exchange.new_topic(f"test/{item.nodeid}")
        meeting = self._meet(topic, case.devices[self._job.local_rank])
        if isinstance(meeting, str):
            return _refusal(item, meeting)
        following = case_of(nextitem) if nextitem and nextitem.nodeid in self._position else None
        shares_group = following and self._kind_of(following) == self._kind_of(case) and _takes_any_group(following)
        peers = Peers(self.exchange, topic, meeting.devices, lambda: _timeout_of(item), case.marked.check_collectives)
        # Fixtures go while their group is still there, where it is known that the next test won't share it.
        result = self._run(item, nextitem if shares_group and case.marked.init_group else None, topic, meeting, peers)
        is_in_step = are_in_step(result.ranks) and peers.policy.comparison.is_in_step
        if has_diverged(result.ranks) or not is_in_step:
            self._drop_group(abort=True)  # which also wakes the ranks that are still waiting for this one
            self._tear_down_together(item, topic, result.ranks)
        elif not case.marked.init_group or (self._made_the_group and following is None):
            self._drop_group()
        return Replay(item, result, [self._observer.notice])

    def _kind_of(self, case: Case) -> tuple[str, str]:
        return case.backend, case.collective(self._context.inventory)

    def _meet(self, topic: str, device: str) -> _MeetingPoint | str:
        """Or who is missing. Another machine gets a folder of the same name as rank 0's."""
        own = [device, str(self._new_folder("shared-")), spare_port()] if self._job.rank == 0 else [device]
        answers = self.exchange.gather(f"{topic}/ready", own, self._wait)
        if None in answers:
            return _by_rank(["it has left the job, or is stuck" if answer is None else None for answer in answers])
        _, folder, port = answers[0]
        os.makedirs(folder, exist_ok=True)
        return _MeetingPoint([answer[0] for answer in answers], Path(folder), port)

    def _run(
        self, item: pytest.Item, keep: pytest.Item | None, topic: str, meeting: _MeetingPoint, peers: "Peers"
    ) -> TeamResult:
        with contextlib.ExitStack() as undo:
            try:
                self._join(item, topic, meeting, undo)
                self._observer.listener = peers.note
            except Exception as error:
                peers.take(failed_to_start(error))
                return peers.gather(group_state=None)
            undo.callback(setattr, self._observer, "listener", None)
            stop = pytest.fail.Exception("stopped, as the test can't pass any more", pytrace=False)
            with peers.watching(stop, private.abort_groups, self._say), _compat.leaving_no_trace(item):
                TestInRank(item, keep, peers.take, peers.note).run()
            return peers.gather({} if self._group is None else runner.group_state(self._group))

    @functools.cached_property
    def _observer(self) -> observer.Observer:
        return observer.Observer(self._job.rank, self._job.world_size)

    def _join(self, item: pytest.Item, topic: str, meeting: _MeetingPoint, undo: contextlib.ExitStack) -> None:
        job, case = self._job, item.stash[CASE]
        rank = Rank(
            rank=job.rank,
            local_rank=job.local_rank,
            world_size=job.world_size,
            device=meeting.devices[job.rank],
            collective=case.collective(self._context.inventory),
            shared_path=meeting.shared_path,
        )
        case = item.stash[CASE] = case._replace(rank=rank)
        # torchrun has NCCL's watchdog kill the process on an error. torch wants that off where groups are aborted.
        _set_for_now(undo, TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
        if self._kind != self._kind_of(case) or not _takes_any_group(case):
            self._drop_group()
        os.environ.update(vendor_of(case.backend).binding(self._context.inventory, case.device_index, is_rank=False))
        devices.ensure_backend(case.backend, self._context.inventory.backend(case.backend).loader)
        if self._kind is None:
            self._kind, self._made_the_group = self._kind_of(case), not torch.distributed.is_initialized()
        if not case.marked.init_group:
            group.keep_stores_on_loopback()
            # The agent's store still has the keys of the groups that earlier tests have made.
            _set_for_now(undo, MASTER_PORT=str(meeting.port), TORCHELASTIC_USE_AGENT_STORE="False")
            return
        limit = _timeout_of(item) + ALLOWANCE  # the watchdog comes first, and aborts the group
        if self._group is None:
            store = torch.distributed.PrefixStore(f"{topic}/group", self.exchange.store)
            self._group = group.join_group(
                case.backend, case.device_index, rank.collective, store, job.rank, job.world_size, limit
            )
        undo.enter_context(private.group_timeout(self._group, rank.collective, limit))

    def _tear_down_together(self, item: pytest.Item, topic: str, ranks: Sequence[RankResult]) -> None:
        """Fixtures may hold subgroups, which have gone with the group. Their errors become this test's."""
        own = ""
        try:
            _compat.tear_down_to(item.session, None)
        except (Exception, pytest.fail.Exception) as error:
            # After a fault, that the group is gone is no news.
            if not (has_diverged(ranks) and re.search("process group", str(error), re.IGNORECASE)):
                own = for_the_report(traceback.format_exc())
        wait = ALLOWANCE if has_diverged(ranks) else self._wait
        for rank, text in zip(ranks, self.exchange.gather(f"{topic}/teardown", own, wait), strict=True):
            if text and rank.finished and rank.current_phase == "teardown" and rank.phases[-1].outcome != "failed":
                message = text.splitlines()[-1]
                rank.phases[-1] = Phase(when="teardown", outcome="failed", message=message, text=text, at=time.time())

    def _drop_group(self, *, abort: bool = False) -> None:
        if self._kind is None:
            return
        self._group = self._kind = None
        with last_resort(0, self._say):
            if abort:
                private.abort_groups()
            elif torch.distributed.is_initialized():  # the test may have destroyed it
                torch.distributed.destroy_process_group()
            gc.collect()  # its connections close with its last reference

    def _leave(self) -> None:
        self._drop_group()
        self.exchange.leave(self._wait)


def _takes_any_group(case: Case) -> bool:
    return case.marked.init_group and not case.marked.fresh


def _set_for_now(undo: contextlib.ExitStack, **variables: str) -> None:
    patch = undo.enter_context(pytest.MonkeyPatch.context())
    for name, value in variables.items():
        patch.setenv(name, value)


def _by_rank(reasons: list[str | None]) -> str:
    return "; ".join(f"rank {rank}: {reason}" for rank, reason in enumerate(reasons) if reason)


def _refusal(item: pytest.Item, problem: str) -> Replay:
    failure = Phase(when="setup", outcome="failed", message=f"needs every rank of the job; {problem}")
    return Replay(item, TeamResult([RankResult(rank=0, device="", phases=[failure], finished=True)]))


def _timeout_of(item: pytest.Item) -> float:
    timer = item.stash.get(TIMER, None)
    return float(min(item.stash[CASE].marked.timeout or math.inf, (timer and timer.timeout) or math.inf))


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
    timer.name, timer.daemon = "hwmatrix-last-chance", True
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
