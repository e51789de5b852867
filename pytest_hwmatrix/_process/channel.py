"""Messages between two processes: one JSON object per line, over a socket pair."""

import contextlib
import json
import socket
from collections import deque
from typing import Any

Message = dict[str, Any]
_SEND_TIMEOUT = 60.0


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        # A program that a test starts must not keep the channel open after its rank has died.
        connection.set_inheritable(False)
        self.connection = connection
        self.closed = False
        self._partial = bytearray()
        self._ready: deque[Message] = deque()

    def send(self, **message: Any) -> None:
        """Does nothing if the other side has gone: its exit status tells that story better."""
        data = json.dumps(message, default=repr).encode() + b"\n"
        with contextlib.suppress(OSError):
            self.connection.settimeout(_SEND_TIMEOUT)
            self.connection.sendall(data)

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message; None once the other side has closed, or after `timeout` of silence."""
        while not self._ready and self._read(timeout):
            pass
        return self._ready.popleft() if self._ready else None

    def drain(self) -> list[Message]:
        """Every message that has arrived, without waiting."""
        while self._read(0):
            pass
        messages = list(self._ready)
        self._ready.clear()
        return messages

    def close(self) -> None:
        self.closed = True
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # also ends the copies that forks have inherited
        self.connection.close()

    def _read(self, timeout: float | None) -> bool:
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
            self._ready.extend(json.loads(line) for line in lines)
        return not self.closed
