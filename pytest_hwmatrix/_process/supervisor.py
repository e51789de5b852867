"""The supervisor: a tiny process between the owner and a worker, which ends the worker and all its descendants.

A thread inside the worker could not do this job, because a worker may hang while it holds the GIL.
The supervisor acts when the worker exits, when the owner closes the control socket, and when the owner dies.
"""

import contextlib
import os
import sys
import threading
from _socket import SHUT_WR
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from pytest_hwmatrix._process import worker
from pytest_hwmatrix._process.channel import Channel, Socket
from pytest_hwmatrix._system import SOCKETS_ARE_TCP, Descendants, die_with_parent, given_socket, has_lost_parent

_OWNER_POLL = 0.5
_SWEEP_TIMEOUT = 4.0


class _Worker(NamedTuple):
    """The process that is being supervised."""

    pid: int
    #: Waits until it has ended, and returns its exit status.
    wait: Callable[[], int]


def main(control: str, channel: str, folder: str, method: str, owner: str) -> NoReturn:
    """Supervise, in a new interpreter. The arguments come from its command line."""
    supervise(given_socket(control), given_socket(channel), folder, method, int(owner))


def supervise(connection: Socket, channel: Socket, folder: str, method: str, owner: int) -> NoReturn:
    """Start a worker by `method`, "fork" or "spawn", and report its id and exit status on `connection`.

    The worker gets `channel`. `owner` is the id of the process whose death is to end it.
    """
    control = Channel(connection)
    descendants = Descendants()
    process = _fork_worker(connection, channel, folder) if method == "fork" else _spawn_worker(channel, folder)
    if not SOCKETS_ARE_TCP:  # there, our copy keeps the worker's exit from resetting its last messages
        channel.close()
    control.send(pid=process.pid)

    reaped = threading.Event()
    orphaned = threading.Event()
    arguments = (control, descendants, process.pid, owner, reaped, orphaned)
    watcher = threading.Thread(target=_watch, args=arguments, daemon=True)
    watcher.start()
    status = process.wait()
    reaped.set()

    descendants.sweep(process.pid, _SWEEP_TIMEOUT)
    if SOCKETS_ARE_TCP:
        with contextlib.suppress(OSError):
            channel.shutdown(SHUT_WR)
    # The watcher owns the socket's timeout, so this bypasses `Channel.send`.
    with contextlib.suppress(OSError):
        connection.sendall(b'{"exit": %d}\n' % status)
    watcher.join()
    if orphaned.is_set():  # the owner would have removed the folder
        import shutil

        os.closerange(1, 3)  # they lead into the folder, and Windows can't remove an open file
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _fork_worker(control: Socket, channel: Socket, folder: str) -> _Worker:
    """Start the worker as a fork of this process, in a session of its own."""
    if sys.platform != "linux":
        raise OSError("only Linux forks its workers")
    pid = os.fork()
    if pid == 0:
        control.close()
        die_with_parent()
        os.setsid()
        worker.work(channel, folder)

    def wait() -> int:
        while True:  # adopted orphans are reaped on the way, so that they don't linger as zombies
            ended, status = os.wait()
            if ended == pid:
                return os.waitstatus_to_exitcode(status)

    return _Worker(pid, wait)


def _spawn_worker(channel: Socket, folder: str) -> _Worker:
    """Start the worker as a new interpreter."""
    # A supervisor that forks starts faster without this module.
    from pytest_hwmatrix._process.child import interpreter_flags, start_interpreter

    process = start_interpreter(worker.__name__, [channel], [folder], flags=interpreter_flags())
    return _Worker(process.pid, process.wait)


def _watch(
    control: Channel, descendants: Descendants, pid: int, owner: int, reaped: threading.Event, orphaned: threading.Event
) -> None:
    """Pass on the owner's signals until it says to stop or has gone, and then kill the worker."""
    while True:
        message = control.receive(_OWNER_POLL) or {}
        if message.get("do") == "signal" and not reaped.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, message["number"])
        elif message.get("do") == "stop":
            break
        # A fork of the owner can hold the socket open after the owner's death, hence the second test.
        elif control.closed or has_lost_parent(owner):
            orphaned.set()
            break
    if not reaped.is_set():
        descendants.kill(pid)
