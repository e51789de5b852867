"""The processes that run a distributed or isolated test, the watch on them, and their use of pytest's terminal."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._process.channel import Message
from pytest_hwmatrix._process.child import Child, dump_stacks, stop_all, wait_for_any
from pytest_hwmatrix._ranks.replay import show_output
from pytest_hwmatrix._ranks.results import (
    Disagreement,
    Phase,
    RankResult,
    TeamResult,
    TrailReader,
    are_in_step,
    is_waiting_for_peers,
    label_of,
    trail_path,
)
from pytest_hwmatrix._ranks.stopping import StopPolicy, has_diverged
from pytest_hwmatrix._system import CAN_LEND_TERMINAL

#: How often the ranks' files are read.
_TICK = 0.2
#: How long a rank that takes a step in its debugger keeps its turn. The step may need the rank that is next.
_STEP = 1.0
_LOG_LIMIT = 10_000
_TEARDOWN_TIMEOUT = 60.0
# After a fault, a fixture's teardown may wait for a rank that is gone. This is how often we look whether it does.
_TEARDOWN_GRACE = 3.0


class Console:
    """For one test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.is_live = config.getoption("capture", "no") in ("no", "tee-sys")
        #: Why a rank was given no prompt.
        self.refusal: str | None = None
        self._has_written = False

    def show(self, label: str, stdout: str, stderr: str) -> None:
        if stdout or stderr:
            self._start_a_line()
            show_output(label, stdout, stderr)

    def show_log(self, label: str, text: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if reporter is not None:
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                for line in text.splitlines():
                    reporter.write_line(label + line)
                reporter.flush()

    @contextlib.contextmanager
    def lend(self) -> Iterator[str]:
        with _compat.capture_suspended(self._config):
            if not CAN_LEND_TERMINAL:
                self._refuse("on Windows it can't be handed to another process", "Log or print instead")
            if _compat.worker_input(self._config) is not None:
                self._refuse("an xdist worker has none", "Run this test without -n")
            if not os.isatty(0):
                self._refuse("pytest's standard input is none", "Run pytest in one, or take the breakpoint out")
            self._start_a_line()
            with _terminal_keeping_its_modes() as path:
                yield path

    def quit(self) -> NoReturn:
        pytest.exit("Quitting debugger")

    def _refuse(self, found: str, remedy: str) -> NoReturn:
        self.refusal = f"a debugger in a rank needs a terminal, and {found}. {remedy}."
        raise NoTerminalError(self.refusal)

    def _start_a_line(self) -> None:
        """pytest has left the test's name, or its dots, on this one."""
        if not self._has_written:
            self._has_written = True
            print(flush=True)


@contextlib.contextmanager
def _terminal_keeping_its_modes() -> Iterator[str]:
    """A rank that dies at its prompt leaves the terminal without echo."""
    if sys.platform == "win32":
        raise OSError("Windows has no termios")
    import termios

    modes = termios.tcgetattr(0)
    try:
        yield os.ttyname(0)
    finally:
        termios.tcsetattr(0, termios.TCSANOW, modes)


class NoTerminalError(Exception):
    """Its text says what to do."""


class WatchLimits(NamedTuple):
    #: For the imports, the rendezvous and collection.
    start_up: float
    #: From there on.
    timeout: float | None
    checks_collectives: bool


class Watch:
    def __init__(
        self,
        children: Sequence[Child],
        devices: Sequence[str],
        trails: Sequence[TrailReader],
        limits: WatchLimits,
        console: Console,
    ) -> None:
        self._children, self._limits, self._console = children, limits, console
        self._ranks = [RankResult(rank=rank, device=device) for rank, device in enumerate(devices)]
        self._trails = trails
        #: The time spent in debuggers, which the clock of `_now` leaves out.
        self._paused = 0.0
        self.policy = StopPolicy(devices, checks_collectives=limits.checks_collectives, clock=self._now)
        #: When each rank last said something.
        self._heard = [self._now()] * len(devices)
        #: (deadline, the limit that it stands for), by who set it.
        self._deadlines = {"start-up": (self._now() + limits.start_up, limits.start_up)}
        #: The ranks that want the terminal, and the last word of one that has had it.
        self._debugging: list[int] = []
        self._returned: Message | None = None

    def run(self) -> TeamResult:
        timeout, disagreement = self._follow()
        for rank in self._ranks:
            self._read_trail(rank, is_last=True)
        for child, rank in zip(self._children, self._ranks, strict=True):
            rank.stdout += child.new_stdout()
            rank.stderr += child.new_stderr()
            if not rank.finished:
                self.policy.note_wait(rank)
        return TeamResult(self._ranks, timeout, disagreement or self.policy.disagreement(is_last=True))

    def _follow(self) -> tuple[float | None, Disagreement | None]:
        """Until all have finished or are to be stopped. Returns the limit or the disagreement that stops them."""
        next_tick = self._now() + _TICK
        while running := self._running():
            deadline, limit = min(self._deadlines.values(), default=(math.inf, math.inf))
            if self._debugging:
                self._serve_debuggers()
            elif self._now() >= next_tick:
                if disagreement := self._tick(running):
                    return None, disagreement
                next_tick = self._now() + _TICK
            elif self._now() >= deadline:
                self._look_at(running)
                if not self._debugging:
                    return None if all(rank.finished for rank in self._ranks) else limit, None
            elif self.policy.is_hopeless(running, self._ranks, self._look_at) and not self._debugging:
                break
            else:
                self._wait(min(deadline, next_tick) - self._now())
        return None, None

    def _tick(self, running: list[RankResult]) -> Disagreement | None:
        if self._console.is_live:
            self._show_output()
        sleepers = self.policy.sleepers(running, lambda rank: self._children[rank].cpu_seconds(), self._look_at)
        for rank, is_asleep in sleepers.items():
            self.policy.take(rank, [("asleep", is_asleep)])
        return self.policy.disagreement()

    def _now(self) -> float:
        return time.monotonic() - self._paused

    def _running(self) -> list[RankResult]:
        return [rank for rank in self._ranks if not rank.finished and rank.death is None]

    def _look_at(self, running: list[RankResult]) -> None:
        for rank, stacks in zip(running, dump_stacks([self._children[rank.rank] for rank in running]), strict=True):
            rank.stacks = stacks
            self.policy.note_wait(rank)
        self._wait(0)

    # Messages

    def _wait(self, seconds: float) -> None:
        wait_for_any([self._children[rank.rank] for rank in self._running()], time.monotonic() + seconds)
        for child, rank in zip(self._children, self._ranks, strict=True):
            messages = child.poll()
            self._read_trail(rank)  # which by now has all that came before these
            for message in messages:
                self._take(rank, message)
            if rank.death is None:
                rank.unreported_seconds = self._now() - self._heard[rank.rank]
            if child.ended and not rank.finished and rank.death is None:
                rank.death, rank.died_at, rank.stacks = child.ending(), time.time(), child.new_stacks()
        if "start-up" in self._deadlines and all(rank.started for rank in self._ranks):
            del self._deadlines["start-up"]
            self._limit("marker", self._limits.timeout)

    def _take(self, rank: RankResult, message: Message) -> None:
        match message["event"]:
            case "finished":
                rank.finished, rank.warnings, rank.group_state = True, message["warnings"], message["group_state"]
            case "wants terminal":
                self._debugging.append(rank.rank)
            case "returns terminal":
                self._returned = message

    def _limit(self, source: str, seconds: float | None) -> None:
        if seconds:
            self._deadlines[source] = (self._now() + seconds, seconds)

    # Files

    def _read_trail(self, rank: RankResult, *, is_last: bool = False) -> None:
        events = self._trails[rank.rank].read()
        for kind, content in events:
            match kind:
                case "started":
                    rank.started, self._heard[rank.rank] = True, self._now()
                case "timeout":
                    self._limit("pytest-timeout", content)
                case "result":
                    rank.phases.append(Phase(**content))
                    rank.log, self._heard[rank.rank] = [], self._now()
                case "log":
                    rank.log.append(content)
                case "live log":
                    self._console.show_log(self._label(rank.rank), content)
        del rank.log[:-_LOG_LIMIT]
        self.policy.take(rank.rank, events, is_last=is_last)

    def _show_output(self) -> None:
        for child, rank in zip(self._children, self._ranks, strict=True):
            stdout, stderr = child.new_stdout(whole_lines=True), child.new_stderr(whole_lines=True)
            self._console.show(self._label(rank.rank), stdout, stderr)
            if not self._console.is_live:  # the report wants it too
                rank.stdout += stdout
                rank.stderr += stderr

    def _label(self, rank: int) -> str:
        return label_of(rank, len(self._ranks))

    # Debuggers

    def _serve_debuggers(self) -> None:
        """One rank at a time, with the clock stopped."""
        start, now = time.monotonic(), self._now()
        earlier = dict(self._deadlines)
        try:
            with self._console.lend() as terminal:
                while self._debugging:
                    self._lend(self._debugging.pop(0), terminal)
        except NoTerminalError as error:
            self._children[self._debugging.pop(0)].channel.send(refusal=str(error))
        self._paused += time.monotonic() - start
        self._heard = [min(heard, now) for heard in self._heard]
        for source, (_, seconds) in self._deadlines.items() - earlier.items():
            self._limit(source, seconds)

    def _lend(self, rank: int, terminal: str) -> None:
        child = self._children[rank]
        self._show_output()
        self._returned = None
        child.channel.send(terminal=terminal)
        while (returned := self._returned) is None:
            if child.ended:
                return
            try:
                self._wait(_TICK)
            except KeyboardInterrupt:  # it is meant for the prompt, but only this process hears the terminal
                child.interrupt()
        if returned["quits"]:
            self._console.quit()
        last_moment = time.monotonic() + _STEP
        while returned["steps"] and rank not in self._debugging and time.monotonic() < last_moment:
            self._wait(_TICK)
        self._debugging.sort(key=lambda waiting: waiting != rank)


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

    def run(self, job: Json, limits: WatchLimits, console: Console) -> TeamResult:
        self.is_reusable, self.is_in_step, self._idle = False, False, []
        for trail in self._trails:
            trail.restart()
        watch = Watch(self._children, self._devices, self._trails, limits, console)
        for child in self._children:
            child.channel.send(do="run", **job)
        result = watch.run()
        self._idle = [child for child, rank in zip(self._children, result.ranks, strict=True) if rank.finished]
        self.is_in_step = are_in_step(result.ranks) and watch.policy.comparison.is_in_step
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
            return self._order({"do": "close", "keep": 0, "in_step": self.is_in_step}, quickly=quickly)
        finally:
            self.is_reusable, self._idle = False, []
            stop_all(self._children)
            for trail in self._trails:
                trail.close()

    def _order(self, order: Json, *, quickly: bool = False) -> list[str]:
        """Have the idle ranks tear fixtures down, and return their errors. A rank that is at work gets its time."""
        waiting = list(self._idle)
        errors: list[str] = []
        lost: list[str] = []
        deadline = time.monotonic() + (_TEARDOWN_GRACE if quickly else _TEARDOWN_TIMEOUT)
        next_look = math.inf if self.is_in_step else time.monotonic() + _TEARDOWN_GRACE
        for child in waiting:
            child.channel.send(**order)
        while waiting and time.monotonic() < deadline:
            if time.monotonic() >= next_look:
                if all(map(is_waiting_for_peers, dump_stacks(waiting))):
                    break
                next_look = time.monotonic() + _TEARDOWN_GRACE
            wait_for_any(waiting, min(deadline, next_look))
            for child in list(waiting):
                answers = child.poll()
                if not answers and not child.ended:
                    continue
                waiting.remove(child)
                if answers and answers[0]["exit_status"]:
                    self.verdict = (answers[0]["exit_status"], child.new_stdout() + child.new_stderr())
                error = answers[0]["error"] if answers else child.ending()
                if error:
                    is_own = answers and not answers[0]["lost_peer"]
                    (errors if is_own else lost).append(f"rank {self._children.index(child)}: {error}")
                    next_look = min(next_look, time.monotonic() + _TEARDOWN_GRACE)
        lost += [f"rank {self._children.index(child)}: did not finish in time" for child in waiting]
        # After a fault that has been reported, only a fixture's own error is news.
        errors = errors or (lost if self.is_in_step else [])
        self.is_in_step = self.is_in_step and not errors
        self._idle = [child for child in self._idle if child not in waiting and not child.ended]
        return errors
