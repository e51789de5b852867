"""What a test can leave behind in a rank that goes on to run another."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from pytest_hwmatrix._process import exit_handlers
from pytest_hwmatrix._process.worker import set_environment

# Every subgroup keeps sockets and threads, so ranks that have made this many are replaced.
_GROUP_LIMIT = 64


class Snapshot:
    """The environment, the working directory and the libraries' global state."""

    def __init__(self) -> None:
        self._environment, self._directory = dict(os.environ), os.getcwd()
        self._restore_torch = _ours("state").snapshot() if "torch" in sys.modules else None
        self._accelerate = [_ours("accelerate").read_state()] if "accelerate" in sys.modules else []
        #: False once `restore` has met something that it can't put back.
        self.is_restorable = True

    @contextlib.contextmanager
    def keeping_variables(self) -> Iterator[None]:
        """Those that are set inside stay set."""
        __tracebackhide__ = True
        before = dict(os.environ)
        yield
        self._environment.update(os.environ.items() - before.items())

    def restore(self) -> None:
        set_environment(self._environment)
        os.chdir(self._directory)
        if self._restore_torch is not None:
            self.is_restorable = self._restore_torch()
        if "accelerate" in sys.modules:
            _ours("accelerate").restore_state(*self._accelerate)


def _ours(name: str) -> ModuleType:
    """These import their library, so they are loaded only once the test has."""
    return importlib.import_module(f"pytest_hwmatrix._torch.{name}")


def group_state(group: object) -> dict[str, int | None] | None:
    """Counts that differ between ranks after a stray collective. None if `group` is no longer usable."""
    import torch

    from pytest_hwmatrix._torch.private import collectives_issued

    distributed = torch.distributed
    if not distributed.is_initialized() or distributed.group.WORLD is not group or torch.is_inference_mode_enabled():
        return None
    groups = distributed.get_pg_count()
    return {**collectives_issued(), "groups made": groups} if groups <= _GROUP_LIMIT else None


def forget_the_template() -> None:
    """Forks share its exit handlers and its generators' state. Fresh interpreters don't."""
    exit_handlers.forget_inherited()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
