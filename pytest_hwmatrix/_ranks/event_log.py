"""A rank's event log: a file to which it appends its events, one to a line.

A file needs no reader at the moment of writing, so a rank never blocks on it, and it outlives a rank that crashes.
"""

import io
from pathlib import Path

from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._ranks.protocol import Event, from_line, to_line

_SIZE_LIMIT = 1 << 20


def _path_of(folder: str | Path, rank: int) -> Path:
    return Path(folder, f"events-{rank}")


class EventWriter:
    """The rank's end of its event log."""

    def __init__(self, folder: str | Path, rank: int, channel: Channel | None = None) -> None:
        """`channel` leads to the rank's owner, if it has one."""
        self._file = io.FileIO(_path_of(folder, rank), "a")
        self._channel = channel

    def write(self, event: Event) -> None:
        """Append an event in one write, so that threads need no lock. The watcher finds it at its next tick."""
        self._file.write(to_line(event).encode() + b"\n")

    def announce(self, event: Event) -> None:
        """Append an event, and wake the owner with an empty message so that it reads the event at once."""
        self.write(event)
        if self._channel is not None:
            self._channel.send()


class LineReader:
    """Follows a file to which other processes append lines."""

    def __init__(self, path: Path) -> None:
        self._file = io.FileIO(path, "a+")
        self._file.seek(0)
        self._partial_line = b""

    def skip_to_end(self) -> None:
        """Forget all that has been written so far. The writer must be idle."""
        self._partial_line = b""
        size = self._file.seek(0, io.SEEK_END)
        if size > _SIZE_LIMIT:
            self._file.seek(0)
            self._file.truncate()

    def new_lines(self) -> list[str]:
        data = self._partial_line + self._file.readall()
        *lines, self._partial_line = data.split(b"\n")
        return [line.decode() for line in lines]

    def close(self) -> None:
        self._file.close()


class EventReader(LineReader):
    """The watcher's end of a rank's event log."""

    def __init__(self, folder: str | Path, rank: int) -> None:
        super().__init__(_path_of(folder, rank))

    def new_events(self) -> list[Event]:
        return [from_line(line) for line in self.new_lines()]
