"""The supervisor: a tiny process between the owner and a worker, which ends the worker and all its descendants.

A thread inside the worker could not do this job, because a worker may hang while it holds the GIL.
The supervisor acts when the worker exits, when the owner closes the control socket, and when the owner dies.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from pytest_hwmatrix._process import worker
from pytest_hwmatrix._process.channel import Channel, Socket

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_OWNER_POLL = 0.5
_SWEEP_TIMEOUT = 4.0


def main(control: str, channel: str, folder: str, method: str, owner: str) -> NoReturn:
    supervise(Socket(fileno=int(control)), Socket(fileno=int(channel)), folder, method, int(owner))


def supervise(connection: Socket, channel: Socket, folder: str, method: str, owner: int) -> NoReturn:
    control = Channel(connection)
    # Descendants that leave their process group, or outlive their parent, then still end up as our children.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    pid, wait = _fork_worker(connection, channel, folder) if method == "fork" else _spawn_worker(channel, folder)
    channel.close()
    control.send(pid=pid)
    reaped, orphaned = threading.Event(), threading.Event()
    watcher = threading.Thread(target=_watch, args=(control, pid, owner, reaped, orphaned), daemon=True)
    watcher.start()
    status = wait()
    reaped.set()
    _sweep(pid)
    # The watcher owns the socket's timeout, so this bypasses `Channel.send`.
    with contextlib.suppress(OSError):
        connection.sendall(b'{"exit": %d}\n' % status)
    watcher.join()
    if orphaned.is_set():
        import shutil

        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _fork_worker(control: Socket, channel: Socket, folder: str) -> tuple[int, Callable[[], int]]:
    if sys.platform != "linux":
        raise OSError("only Linux forks its workers")
    pid = os.fork()
    if pid == 0:
        control.close()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setsid()
        worker.work(channel, folder)

    def wait() -> int:
        while True:  # adopted orphans are reaped on the way, so that they don't linger as zombies
            ended, status = os.wait()
            if ended == pid:
                return os.waitstatus_to_exitcode(status)

    return pid, wait


def _spawn_worker(channel: Socket, folder: str) -> tuple[int, Callable[[], int]]:
    from pytest_hwmatrix._process.interpreter import interpreter_flags, start_interpreter

    process = start_interpreter(worker.__name__, [channel], [folder], flags=interpreter_flags())
    return process.pid, process.wait


def _watch(control: Channel, pid: int, owner: int, reaped: threading.Event, orphaned: threading.Event) -> None:
    while True:
        message = control.receive(_OWNER_POLL) or {}
        if message.get("do") == "signal" and not reaped.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, message["number"])
        elif message.get("do") == "stop":
            break
        # A fork of the owner can hold the socket open after the owner's death, hence the second test.
        elif control.closed or (sys.platform != "win32" and os.getppid() != owner):
            orphaned.set()
            break
    if reaped.is_set():
        return
    if sys.platform == "linux":
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)  # the sweep gets the rest
    else:
        _kill_descendants()


def _sweep(pid: int) -> None:
    """End whatever the worker left behind."""
    if sys.platform == "win32":
        return
    if sys.platform != "linux":
        # Without a subreaper, orphans can only be found through the worker's own process group.
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    deadline = time.monotonic() + _SWEEP_TIMEOUT
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                _kill_descendants()
                time.sleep(0.005)


def _kill_descendants() -> None:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
