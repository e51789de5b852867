"""pytest's terminal as the ranks share it: for their output, their live logs and their debuggers."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._process.child import Child
from pytest_hwmatrix._ranks.protocol import (
    LoggedLive,
    NoTerminal,
    ReturnsTerminal,
    TakeTerminal,
    WantsTerminal,
    send_order,
)
from pytest_hwmatrix._ranks.replay import show_output
from pytest_hwmatrix._ranks.results import RankResult, label_of
from pytest_hwmatrix._ranks.watcher import TICK
from pytest_hwmatrix._system import CAN_LEND_TERMINAL

#: How long a rank that takes a step in its debugger keeps its turn. The step may need the rank that is next.
_STEP_SECONDS = 1.0


class NoTerminalError(Exception):
    """There is no terminal to lend. The text says what to do."""


class Console:
    """pytest's side of the terminal, for one test."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        #: Output is shown as it comes, and not kept for the report.
        self.is_live = config.getoption("capture", "no") in ("no", "tee-sys")
        #: Why a rank was given no prompt.
        self.notice: str | None = None
        self._has_written = False

    def show(self, label: str, stdout: str, stderr: str) -> None:
        if stdout or stderr:
            self._start_a_line()
            show_output(label, stdout, stderr)

    def show_log(self, label: str, text: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if reporter is None:
            return
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            for line in text.splitlines():
                reporter.write_line(label + line)
            reporter.flush()

    @contextlib.contextmanager
    def lend(self) -> Iterator[str]:
        """Yield the terminal's path, with capture suspended. Raise `NoTerminalError` if there is none."""
        with _compat.capture_suspended(self._config):
            if not CAN_LEND_TERMINAL:
                self._reject("on Windows it can't be handed to another process", "Log or print instead")
            if _compat.worker_input(self._config) is not None:
                self._reject("an xdist worker has none", "Run this test without -n")
            if not os.isatty(0):
                self._reject("pytest's standard input is none", "Run pytest in one, or take the breakpoint out")
            self._start_a_line()
            with _terminal_keeping_its_modes() as path:
                yield path

    def _reject(self, problem: str, remedy: str) -> NoReturn:
        self.notice = f"a debugger in a rank needs a terminal, and {problem}. {remedy}."
        raise NoTerminalError(self.notice)

    def _start_a_line(self) -> None:
        """End the line on which pytest has left the test's name, or its dots."""
        if not self._has_written:
            self._has_written = True
            print(flush=True)


@contextlib.contextmanager
def _terminal_keeping_its_modes() -> Iterator[str]:
    """Yield the terminal's path, and restore its modes afterwards. A rank that dies at its prompt leaves echo off."""
    if sys.platform == "win32":
        raise OSError("Windows has no termios")
    import termios

    modes = termios.tcgetattr(0)
    try:
        yield os.ttyname(0)
    finally:
        termios.tcsetattr(0, termios.TCSANOW, modes)


class SharedTerminal:
    """The watcher's `Terminal`. It labels the ranks' output, and has their debuggers take turns."""

    def __init__(self, console: Console, children: Mapping[int, Child], world_size: int) -> None:
        self._console = console
        self._children = children
        self._world_size = world_size
        #: The ranks whose debuggers want the terminal, in the order of their turns.
        self._queue: list[int] = []
        #: How the prompt that has the terminal has ended. None while it lasts.
        self._returned: ReturnsTerminal | None = None

    @property
    def is_wanted(self) -> bool:
        return bool(self._queue)

    def take(self, rank: int, event: LoggedLive | WantsTerminal | ReturnsTerminal) -> None:
        match event:
            case LoggedLive():
                self._console.show_log(label_of(rank, self._world_size), event.text)
            case WantsTerminal():
                self._queue.append(rank)
            case ReturnsTerminal():
                self._returned = event

    def pass_on_output(self, ranks: Sequence[RankResult], *, is_last: bool = False) -> None:
        if is_last:
            for rank, child in self._children.items():
                ranks[rank].stdout += child.new_stdout()
                ranks[rank].stderr += child.new_stderr()
        elif self._console.is_live:
            self._show_output(ranks)

    def serve_debuggers(self, ranks: Sequence[RankResult], wait: Callable[[float], None]) -> None:
        try:
            with self._console.lend() as path:
                while self._queue:
                    self._show_output(ranks)
                    self._lend_to(self._queue.pop(0), path, wait)
        except NoTerminalError as error:
            child = self._children[self._queue.pop(0)]
            send_order(child.channel, NoTerminal(str(error)))

    def _show_output(self, ranks: Sequence[RankResult]) -> None:
        for rank, child in self._children.items():
            stdout = child.new_stdout(whole_lines=True)
            stderr = child.new_stderr(whole_lines=True)
            self._console.show(label_of(rank, self._world_size), stdout, stderr)
            if not self._console.is_live:  # the report wants it too
                ranks[rank].stdout += stdout
                ranks[rank].stderr += stderr

    def _lend_to(self, rank: int, path: str, wait: Callable[[float], None]) -> None:
        """Give a rank one prompt. If the user takes a step there, that rank's next prompt comes first."""
        child = self._children[rank]
        self._returned = None
        send_order(child.channel, TakeTerminal(path))
        returned = self._wait_for_return(child, wait)
        if returned is None:
            return
        if returned.quits:
            pytest.exit("Quitting debugger")
        last_moment = time.monotonic() + _STEP_SECONDS
        while returned.steps and rank not in self._queue and time.monotonic() < last_moment:
            wait(TICK)
        self._queue.sort(key=lambda waiting: waiting != rank)

    def _wait_for_return(self, child: Child, wait: Callable[[float], None]) -> ReturnsTerminal | None:
        """Wait until the prompt has ended. Return None if the rank has died at it."""
        while self._returned is None and not child.ended:
            try:
                wait(TICK)
            except KeyboardInterrupt:  # it is meant for the prompt, but only this process hears the terminal
                child.interrupt()
        return self._returned
