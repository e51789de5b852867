"""What a test can leave behind in a rank that goes on to run another."""

import atexit
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType

# Every subgroup keeps sockets and threads, so ranks that have made this many are replaced.
_GROUP_LIMIT = 64


def snapshot() -> Callable[[], None]:
    """Returns the function that puts back the environment, the working directory and the libraries' global state."""
    environment, directory = dict(os.environ), os.getcwd()
    restore_torch = _ours("state").snapshot() if "torch" in sys.modules else None
    accelerate_state = [_ours("accelerate").read_state()] if "accelerate" in sys.modules else []

    def restore() -> None:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        for name, value in environment.items() - os.environ.items():
            os.environ[name] = value
        os.chdir(directory)
        if restore_torch is not None:
            restore_torch()
        if "accelerate" in sys.modules:
            _ours("accelerate").restore_state(*accelerate_state)

    return restore


def _ours(name: str) -> ModuleType:
    """These import their library, so they are loaded only once the test has."""
    return importlib.import_module(f"pytest_hwmatrix._torch.{name}")


def group_state(group: object) -> list[int | None] | None:
    """Counts that differ between ranks after a stray collective. None if `group` is no longer usable."""
    import torch

    from pytest_hwmatrix._torch.private import collectives_issued

    distributed = torch.distributed
    if not distributed.is_initialized() or distributed.group.WORLD is not group or torch.is_inference_mode_enabled():
        return None
    groups = distributed.get_pg_count()
    return [collectives_issued(), groups] if groups <= _GROUP_LIMIT else None


def forget_the_template() -> None:
    """Forks share its exit handlers and its generators' state. Fresh interpreters don't."""
    atexit._clear()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def run_exit_handlers() -> None:
    """A rank skips the interpreter's shutdown, which can hang in a vendor's runtime. Tests may rely on these."""
    atexit._run_exitfuncs()
