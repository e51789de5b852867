"""A file in which a rank notes its collectives and log records as they happen, so that they outlive its crash."""

import io
from pathlib import Path
from typing import Any

from pytest_hwmatrix._process.channel import from_json, to_json


def trail_path(folder: str | Path, rank: int) -> Path:
    return Path(folder, f"trail-{rank}")


class TrailWriter:
    def __init__(self, path: Path) -> None:
        self._file = io.FileIO(path, "a")

    def note(self, kind: str, content: Any = None) -> None:
        """In one write, so that threads need no lock."""
        self._file.write(to_json([kind, content]).encode() + b"\n")


class TrailReader:
    """For one test. The rank must be idle when it is made."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        io.FileIO(path, "w").close()

    def read(self) -> list[Any]:
        """The new (kind, content) pairs."""
        with io.FileIO(self._path) as file:
            file.seek(self._offset)
            whole = file.readall().rpartition(b"\n")[0]
        self._offset += len(whole) + bool(whole)
        return [from_json(line) for line in whole.decode().splitlines()]
