"""In a rank: the state that a test may change, and that the next test must not inherit."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

from pytest_hwmatrix._process.worker import set_environment


class Snapshot:
    """A copy of the environment, the working directory and the libraries' global state.

    The modules that read a library's state import that library, so each is imported only if the test has loaded it.
    """

    def __init__(self) -> None:
        """Take the copy now."""
        self._environment = dict(os.environ)
        self._directory = os.getcwd()
        self._restore_torch: Callable[[], bool] = lambda: True
        #: It is empty if accelerate was not loaded yet.
        self._accelerate_state = []
        if "torch" in sys.modules:
            from pytest_hwmatrix._torch.state import snapshot

            self._restore_torch = snapshot()
        if "accelerate" in sys.modules:
            from pytest_hwmatrix._torch.accelerate import read_state

            self._accelerate_state.append(read_state())
        #: False once `restore` has found something that it can't put back.
        self.is_restorable = True

    @contextlib.contextmanager
    def keeping_variables(self) -> Iterator[None]:
        """Let the variables that are set during the block outlast `restore`."""
        before = dict(os.environ)
        yield
        self._environment.update(os.environ.items() - before.items())

    def restore(self) -> None:
        set_environment(self._environment)
        os.chdir(self._directory)
        self.is_restorable = self._restore_torch()
        if "accelerate" in sys.modules:
            from pytest_hwmatrix._torch.accelerate import restore_state

            restore_state(*self._accelerate_state)
