"""A file in which a rank notes what happens. That outlives its crash, and unlike a message it wakes nobody."""

import io
from pathlib import Path
from typing import Any

from pytest_hwmatrix._process.channel import from_json, to_json

_SIZE_LIMIT = 1 << 20


def trail_path(folder: str | Path, rank: int) -> Path:
    return Path(folder, f"trail-{rank}")


class TrailWriter:
    def __init__(self, path: Path) -> None:
        self._file = io.FileIO(path, "a")

    def note(self, kind: str, content: Any = None) -> None:
        """In one write, so that threads need no lock."""
        self._file.write(to_json([kind, content]).encode() + b"\n")


class TrailReader:
    def __init__(self, path: Path) -> None:
        self._file, self._partial = io.FileIO(path, "a+"), b""

    def restart(self) -> None:
        """Forgets what has been noted since the last test. The rank must be idle."""
        self._partial = b""
        if self._file.seek(0, io.SEEK_END) > _SIZE_LIMIT:
            self._file.truncate(self._file.seek(0))

    def read(self) -> list[Any]:
        """The new (kind, content) pairs."""
        *lines, self._partial = (self._partial + self._file.readall()).split(b"\n")
        return [from_json(line.decode()) for line in lines]

    def close(self) -> None:
        self._file.close()
