"""The owner's handle on the template, from which workers fork with their imports already done."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from typing import cast

from pytest_hwmatrix._process.channel import Socket
from pytest_hwmatrix._process.child import Child, Forker, wait_for_any
from pytest_hwmatrix._process.interpreter import interpreter_flags

_FORK_TIMEOUT = 30.0


class Template:
    def __init__(self, modules: Sequence[str], environment: Mapping[str, str]) -> None:
        """Returns at once, so that the imports overlap with the owner's own."""
        # With this, a library that asks `torch.cuda.is_available()` on import leaves CUDA fit to be forked.
        environment = {**environment, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        self._child = Child(
            "pytest_hwmatrix._ranks.forkserver:serve", list(modules), environment, flags=interpreter_flags()
        )
        self._answered = False
        #: Why workers have to be fresh interpreters instead.
        self.failure: str | None = None

    def forker(self, timeout: float) -> Forker | None:
        self.failure = self.failure or self._wait_until_ready(timeout)
        if self.failure is None:
            return Forker(self._fork, self._child.folder)
        self.stop()
        return None

    def _wait_until_ready(self, timeout: float) -> str | None:
        """Returns why it can't fork, if it can't."""
        deadline = time.monotonic() + timeout
        while True:
            for message in self._child.poll():
                self._answered = True
                if message.get("failure"):
                    return str(message["failure"])
            if self._child.ended:
                return f"the template {self._child.ending_with_stderr()}"
            if self._answered:
                return None
            if time.monotonic() >= deadline:
                return f"the imports took more than {timeout:g} s"
            wait_for_any([self._child], deadline)

    def stop(self) -> None:
        """Also ends every worker that was forked from it."""
        self._child.stop()

    def _fork(self, control: Socket, channel: Socket, folder: str) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has a template")
        connection = cast(socket.socket, self._child.channel.connection)
        with contextlib.suppress(OSError):  # the worker then shows as lost
            connection.settimeout(_FORK_TIMEOUT)
            socket.send_fds(connection, [os.fsencode(folder)], [control.fileno(), channel.fileno()])
        self._child.channel.receive(_FORK_TIMEOUT)
