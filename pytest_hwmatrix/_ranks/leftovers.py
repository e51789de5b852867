"""What a test can leave behind in a rank that goes on to run another."""

import atexit
import os
import sys
from collections.abc import Callable

# Every subgroup keeps sockets and threads, so ranks that have made this many are replaced.
_GROUP_LIMIT = 64


def snapshot() -> Callable[[], None]:
    """Returns the function that puts back the environment, the working directory and torch's switches."""
    environment, directory = dict(os.environ), os.getcwd()
    restore_torch = None
    if "torch" in sys.modules:
        from pytest_hwmatrix._torch import state

        restore_torch = state.snapshot()

    def restore() -> None:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        for name, value in environment.items() - os.environ.items():
            os.environ[name] = value
        os.chdir(directory)
        if restore_torch is not None:
            restore_torch()

    return restore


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
