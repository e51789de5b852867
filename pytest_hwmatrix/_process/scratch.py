"""Temporary folders. One whose process was killed before it could remove it goes with the next run."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

_PREFIX = "hwmatrix-"
#: Locked while the folder is in use. A process id would not do, since containers may share the temporary folder.
_OWNER = ".hwmatrix-owner"


class Scratch:
    def __init__(self, purpose: str = "", within: str | None = None) -> None:
        import filelock

        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX + purpose, dir=within))
        self._owner = (self.path / _OWNER).open("wb", buffering=0)
        with contextlib.suppress(OSError):  # where nothing can lock, nobody else will remove it
            if filelock.lock_descriptor(self._owner.fileno(), blocking=False):
                self._owner.write(b"locked")

    def close(self) -> None:
        self._owner.close()
        _remove(self.path)


def remove_abandoned() -> None:
    for owner in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_OWNER}"):
        import filelock

        with contextlib.suppress(OSError):  # it is another user's, or has just gone
            if owner.parent.is_symlink() or not (owner.is_file() and owner.stat().st_size):
                continue
            with owner.open("rb") as file:
                is_abandoned = filelock.lock_descriptor(file.fileno(), blocking=False)
            if is_abandoned:
                _remove(owner.parent)


def _remove(folder: Path) -> None:
    """Its marker goes last, in case this is interrupted too."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path, ignore_errors=True)
            elif entry.name != _OWNER:
                os.unlink(entry.path)
    shutil.rmtree(folder, ignore_errors=True)
