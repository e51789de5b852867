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
from pytest_hwmatrix._system import O_NOCTTY


class Debugger:
    """`breakpoint()`, torch's own, `--pdb`, `--trace` and ipdb all come to `Pdb.interaction`."""

    def __init__(self, channel: Channel, label: str) -> None:
        self._channel, self._label, self._pid = channel, label, os.getpid()
        self._turn = threading.RLock()
        self._has_terminal = False
        #: The failure that the next prompt is about.
        self._failure: str | None = None

    @contextlib.contextmanager
    def available(self) -> Iterator[None]:
        """Only while the parent is listening."""
        stock = pdb.Pdb.interaction

        def interaction(debugger: pdb.Pdb, *arguments: Any) -> None:
            __tracebackhide__ = True
            with self._turn:
                is_ours = not self._has_terminal and os.getpid() == self._pid
                with self._on_terminal(self._borrow(), debugger) if is_ours else contextlib.nullcontext():
                    stock(debugger, *arguments)

        pdb.Pdb.interaction = interaction  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            pdb.Pdb.interaction = stock  # type: ignore[method-assign]

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(self, report: pytest.TestReport) -> Generator[None, object, object]:
        self._failure = report.longreprtext
        try:
            return (yield)
        except pytest.fail.Exception:  # the test has its failure already, and the parent adds why there was no prompt
            return []
        finally:
            self._failure = None

    def _borrow(self) -> str:
        __tracebackhide__ = True
        flush_output()
        self._channel.send(event="wants terminal")
        answer = self._channel.receive() or {"refusal": "pytest has gone"}
        if "refusal" in answer:
            pytest.fail(answer["refusal"])
        return str(answer["terminal"])

    @contextlib.contextmanager
    def _on_terminal(self, path: str, debugger: pdb.Pdb) -> Iterator[None]:
        self._has_terminal = True
        try:
            with _standard_streams_on(path):
                debugger.prompt = self._label + debugger.prompt.removeprefix(self._label)
                if self._failure is not None:
                    print(f"{self._label}failed:\n{self._failure}\n")
                yield
        finally:
            self._has_terminal = False
            steps = self._failure is None and getattr(debugger, "stoplineno", -1) != -1  # bdb's sign for `continue`
            self._channel.send(event="returns terminal", steps=steps, quits=getattr(debugger, "quitting", False))


@contextlib.contextmanager
def _standard_streams_on(path: str) -> Iterator[None]:
    terminal, stdin = os.open(path, os.O_RDWR | O_NOCTTY), sys.stdin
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
