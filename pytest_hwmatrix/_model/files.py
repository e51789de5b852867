"""Files that several processes share: writing one so that no reader sees half of it, and taking turns."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from pytest_hwmatrix._system import retry_while_in_use

LIVE_REPORTS_VARIABLE = "HWMATRIX_LIVE_REPORTS"


def write_atomically(path: Path, text: str) -> None:
    path = Path(os.path.realpath(path))  # write through a link instead of replacing it
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".hwmatrix-{os.urandom(6).hex()}.tmp")
    try:
        create_like(draft, path)
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
        retry_while_in_use(lambda: os.replace(draft, path))
    finally:
        draft.unlink(missing_ok=True)


def create_like(path: Path, model: Path) -> None:
    """An empty file with the mode of `model`, if that exists. Others can't open it before it has that mode."""
    has_model = model.exists()
    path.touch(0o600 if has_model else 0o666, exist_ok=False)
    if has_model:
        path.chmod(stat.S_IMODE(model.stat().st_mode) | stat.S_IWUSR)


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
