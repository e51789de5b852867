"""Follows a team through one test: its messages, its collectives, its output and every deadline."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from pytest_hwmatrix._process.blame import is_asleep_in_torch
from pytest_hwmatrix._process.channel import Message
from pytest_hwmatrix._process.child import Child, dump_stacks, wait_for_any
from pytest_hwmatrix._ranks.comparison import STANDSTILL, Comparison
from pytest_hwmatrix._ranks.console import Console, NoTerminalError, label_of
from pytest_hwmatrix._ranks.results import Disagreement, Phase, RankResult, TeamResult
from pytest_hwmatrix._ranks.stopping import CHECK_INTERVAL, has_diverged, should_stop
from pytest_hwmatrix._ranks.trail import TrailReader

#: How often the ranks' files are read.
_TICK = 0.2
#: How long a rank that takes a step in its debugger keeps its turn. The step may need the rank that is next.
_STEP = 1.0
_LOG_LIMIT = 10_000


class Terms(NamedTuple):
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
        terms: Terms,
        console: Console,
    ) -> None:
        self._children, self._terms, self._console = children, terms, console
        self._ranks = [RankResult(rank=rank, device=device) for rank, device in enumerate(devices)]
        self._trails = trails
        self.comparison = Comparison(devices)
        #: The time spent in debuggers, which the clock of `_now` leaves out.
        self._paused = 0.0
        #: When each rank last said something, and when any last issued a collective.
        self._heard, self._last_call = [self._now()] * len(devices), self._now()
        #: (deadline, the limit that it stands for), by who set it.
        self._deadlines = {"start-up": (self._now() + terms.start_up, terms.start_up)}
        #: When the ranks' use of the CPU was last read, and what it was.
        self._cpu_seconds: tuple[float, list[float]] = (-math.inf, [])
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
                rank.is_ahead, rank.wait = self.comparison.is_ahead(rank.rank), self.comparison.wait_of(rank.rank)
        return TeamResult(self._ranks, timeout, disagreement or self._disagreement(silence=0))

    def _follow(self) -> tuple[float | None, Disagreement | None]:
        """Until all have finished or are to be stopped. Returns the limit or the disagreement that stops them."""
        diverged_at, next_check, next_tick = None, math.inf, self._now() + _TICK
        while running := self._running():
            if self._debugging:
                self._serve_debuggers()
                continue
            deadline, limit = min(self._deadlines.values(), default=(math.inf, math.inf))
            now = self._now()
            if now >= next_tick:
                next_tick = now + _TICK
                if self._console.is_live:
                    self._show_output()
                self._look_for_sleepers(running)
                if disagreement := self._disagreement(now - self._last_call):
                    return None, disagreement
            if now >= min(deadline, next_check):
                self._look_at(running)
                if self._debugging:
                    continue
                if now >= deadline:
                    return limit if any(not rank.finished for rank in self._ranks) else None, None
                waited = now - (diverged_at or now)
                if has_diverged(self._ranks) and all(should_stop(rank, self._ranks, waited) for rank in running):
                    break
                next_check = self._now() + CHECK_INTERVAL
                continue
            self._wait(min(deadline, next_check, next_tick) - now)
            if diverged_at is None and has_diverged(self._ranks):
                diverged_at = self._now()
                next_check = diverged_at + CHECK_INTERVAL
        return None, None

    def _now(self) -> float:
        return time.monotonic() - self._paused

    def _running(self) -> list[RankResult]:
        return [rank for rank in self._ranks if not rank.finished and rank.death is None]

    def _disagreement(self, silence: float) -> Disagreement | None:
        return self.comparison.disagreement(silence) if self._terms.checks_collectives else None

    def _look_at(self, running: list[RankResult]) -> None:
        for rank, stacks in zip(running, dump_stacks([self._children[rank.rank] for rank in running]), strict=True):
            rank.stacks, rank.is_ahead = stacks, self.comparison.is_ahead(rank.rank)
        self._wait(0)

    def _look_for_sleepers(self, running: list[RankResult]) -> None:
        """Two ranks with unmet calls may be at work meanwhile, or may each be waiting for the other."""
        then, earlier = self._cpu_seconds
        if self._now() - self._last_call < CHECK_INTERVAL or self._now() - then < STANDSTILL:
            return
        suspects = [rank for rank in running if self.comparison.has_unmet_calls(rank.rank)]
        if len(suspects) < 2 or not self._terms.checks_collectives:
            return
        self._cpu_seconds = now, used = self._now(), [child.cpu_seconds() for child in self._children]
        if then > self._last_call:
            self._look_at(suspects)
            for rank in suspects:
                share = (used[rank.rank] - earlier[rank.rank]) / (now - then)
                self.comparison.take(rank.rank, [("asleep", is_asleep_in_torch(rank.stacks, share))])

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
            self._limit("marker", self._terms.timeout)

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
                case _:
                    self._last_call = self._now()
        del rank.log[:-_LOG_LIMIT]
        self.comparison.take(rank.rank, events, is_last=is_last)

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
