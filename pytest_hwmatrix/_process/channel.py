"""Messages between two processes: one JSON object per line, over a socket pair.

Tests mock `json.dumps` and `socket.socket` while we report on them. So the functions here are bound on import, and
the sockets are of the type that C implements, whose methods can't be replaced.
"""

import _socket
import contextlib
import json
from collections import deque
from typing import Any

from pytest_hwmatrix._system import keep_from_children

Message = dict[str, Any]
Socket = _socket.socket
to_json = json.JSONEncoder(default=repr).encode
from_json = json.JSONDecoder().decode
_SEND_TIMEOUT = 60.0


class Channel:
    """One end of a connection that carries messages."""

    def __init__(self, connection: Socket) -> None:
        # A program that a test starts must not keep the channel open after its rank has died.
        keep_from_children(connection)
        self.connection = connection
        self.closed = False
        self._partial = bytearray()
        self._ready: deque[Message] = deque()

    def send(self, **message: Any) -> None:
        """Send the keyword arguments as one message.

        This does nothing if the other side has gone, since its exit status explains that better.
        """
        data = to_json(message).encode() + b"\n"
        with contextlib.suppress(OSError):
            self.connection.settimeout(_SEND_TIMEOUT)
            self.connection.sendall(data)

    def receive(self, timeout: float | None = None) -> Message | None:
        """Return the next message, or None once the other side has closed or has been silent for `timeout`."""
        while not self._ready and self._read(timeout):
            pass
        return self._ready.popleft() if self._ready else None

    def drain(self, timeout: float = 0) -> list[Message]:
        """Return every message that comes before the other side closes, or is silent for `timeout`."""
        while self._read(timeout):
            pass
        messages = list(self._ready)
        self._ready.clear()
        return messages

    def close(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError):
            self.connection.shutdown(_socket.SHUT_RDWR)  # also ends the copies that forks have inherited
        self.connection.close()

    def _read(self, timeout: float | None) -> bool:
        """Queue the messages that the next chunk of data completes. Return whether a chunk has come."""
        if self.closed:
            return False
        try:
            self.connection.settimeout(timeout)
            data = self.connection.recv(1 << 16)
        except (BlockingIOError, TimeoutError):
            return False
        except OSError:
            data = b""
        self.closed = not data
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self._ready.extend(from_json(line.decode()) for line in lines)
        return not self.closed
