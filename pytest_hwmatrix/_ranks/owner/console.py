"""pytest's own terminal, as ranks use it: for their output, their live logs and their debuggers."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import NoReturn

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._ranks.replay import show_output
from pytest_hwmatrix._system import CAN_LEND_TERMINAL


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
