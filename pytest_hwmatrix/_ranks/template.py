"""The owner's handle on the template, from which workers fork with their imports already done."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from typing import cast

from pytest_hwmatrix._process.channel import Socket
from pytest_hwmatrix._process.child import Child, Launcher, wait_for_news
from pytest_hwmatrix._process.interpreter import interpreter_flags

_FORK_PATIENCE = 30.0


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
        self.obstacle: str | None = None

    def launcher(self, patience: float) -> Launcher | None:
        deadline = time.monotonic() + patience
        while self.obstacle is None:
            for message in self._child.poll():
                self._answered, self.obstacle = True, message.get("obstacle")
            if self.obstacle is None and self._child.ended:
                self.obstacle = f"the template {self._child.ending()}{self._child.last_words()}"
            elif self._answered and self.obstacle is None:
                return Launcher(self._fork, self._child.folder)
            elif self.obstacle is None and time.monotonic() >= deadline:
                self.obstacle = f"the imports took more than {patience:g} s"
            elif self.obstacle is None:
                wait_for_news([self._child], deadline)
        self.stop()
        return None

    def stop(self) -> None:
        """Also ends every worker that was forked from it."""
        self._child.stop()

    def _fork(self, lifeline: Socket, channel: Socket, folder: str) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has a template")
        connection = cast(socket.socket, self._child.channel.connection)
        with contextlib.suppress(OSError):  # the worker then shows as lost
            connection.settimeout(_FORK_PATIENCE)
            socket.send_fds(connection, [os.fsencode(folder)], [lifeline.fileno(), channel.fileno()])
        self._child.channel.receive(_FORK_PATIENCE)
