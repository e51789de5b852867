"""In a rank: a debugger borrows pytest's terminal for each of its prompts."""

import contextlib
import os
import pdb
import sys
import threading
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.worker import flush_output
from pytest_hwmatrix._ranks.event_log import EventWriter
from pytest_hwmatrix._ranks.protocol import NoTerminal, ReturnsTerminal, TakeTerminal, WantsTerminal, receive_order
from pytest_hwmatrix._system import O_NOCTTY


class Debugger:
    """The plugin that moves each prompt to pytest's terminal.

    `breakpoint()`, torch's own, `--pdb`, `--trace` and ipdb all come to `Pdb.interaction`.
    """

    def __init__(self, channel: Channel, events: EventWriter, label: str) -> None:
        self._channel = channel
        self._events = events
        self._label = label
        self._pid = os.getpid()
        self._turn = threading.RLock()
        self._has_terminal = False
        #: The failure that the next prompt is about.
        self._failure: str | None = None

    @contextlib.contextmanager
    def available(self) -> Iterator[None]:
        """Redirect the prompts during the block, which is while the owner is listening."""
        original = pdb.Pdb.interaction

        def interaction(debugger: pdb.Pdb, *arguments: Any) -> None:
            __tracebackhide__ = True
            with self._turn:
                if self._has_terminal or os.getpid() != self._pid:  # a nested prompt, or that of a fork
                    original(debugger, *arguments)
                    return
                with self._on_terminal(self._borrow(), debugger):
                    original(debugger, *arguments)

        pdb.Pdb.interaction = interaction  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            pdb.Pdb.interaction = original  # type: ignore[method-assign]

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(self, report: pytest.TestReport) -> Generator[None, object, object]:
        self._failure = report.longreprtext
        try:
            return (yield)
        except pytest.fail.Exception:  # the test has its failure already, and the owner adds why there was no prompt
            return []
        finally:
            self._failure = None

    def _borrow(self) -> str:
        """Wait for this rank's turn, and return the terminal's path. Fail the test if there is none."""
        __tracebackhide__ = True
        flush_output()
        self._events.announce(WantsTerminal())
        answer = receive_order(self._channel)
        if isinstance(answer, TakeTerminal):
            return answer.path
        pytest.fail(answer.reason if isinstance(answer, NoTerminal) else "pytest has gone")

    @contextlib.contextmanager
    def _on_terminal(self, path: str, debugger: pdb.Pdb) -> Iterator[None]:
        """Use the terminal during the block, and give it back afterwards."""
        self._has_terminal = True
        try:
            with _standard_streams_on(path):
                debugger.prompt = self._label + debugger.prompt.removeprefix(self._label)
                if self._failure is not None:
                    print(f"{self._label}failed:\n{self._failure}\n")
                yield
        finally:
            self._has_terminal = False
            continues = getattr(debugger, "stoplineno", -1) == -1  # that is bdb's sign for `continue`
            steps = self._failure is None and not continues
            self._events.announce(ReturnsTerminal(steps=steps, quits=getattr(debugger, "quitting", False)))


@contextlib.contextmanager
def _standard_streams_on(path: str) -> Iterator[None]:
    """Connect standard input, output and error to a terminal during the block."""
    terminal = os.open(path, os.O_RDWR | O_NOCTTY)
    stdin = sys.stdin
    saved = [os.dup(descriptor) for descriptor in range(3)]
    try:
        for descriptor in range(3):
            os.dup2(terminal, descriptor)
        # torch's debugger has opened /dev/stdin, while that was still nothing.
        with open(0, closefd=False) as sys.stdin:
            yield
    finally:
        flush_output()
        sys.stdin = stdin
        for descriptor, earlier in enumerate(saved):
            os.dup2(earlier, descriptor)
            os.close(earlier)
        os.close(terminal)
