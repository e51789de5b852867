"""Files that several processes share: writing one so that no reader sees half of it, and taking turns."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from pytest_hwmatrix._system import retry_while_in_use

LIVE_REPORTS_VARIABLE = "HWMATRIX_LIVE_REPORTS"


def write_atomically(path: Path, text: str) -> None:
    path = Path(os.path.realpath(path))  # write through a link instead of replacing it
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".hwmatrix-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
        retry_while_in_use(lambda: os.replace(draft, path))
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, timeout: float) -> Iterator[None]:
    """For work that is only wasteful if done twice: it goes ahead unlocked after `timeout`, or if nothing can lock."""
    import filelock

    with contextlib.ExitStack() as stack:
        # A filelock.Timeout is an OSError too. A soft lock would outlive a killed holder.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path, timeout=timeout, fallback_to_soft=False))
        yield


def is_live_report(path: str | Path) -> bool:
    """Whether the pytest that started this process is writing it. A test may run pytest with the same options."""
    return os.path.realpath(path) in os.environ.get(LIVE_REPORTS_VARIABLE, "").split(os.pathsep)
