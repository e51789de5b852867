"""All that differs between Linux, macOS and Windows. Elsewhere, `sys.platform` only narrows types.

Where a difference shows as a missing function, that is what is asked, so that tests can take the function away on
Linux. Every supervisor imports this module, so whatever is slow to import waits until it is needed.
"""

import _socket
import contextlib
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from subprocess import Popen

NAME: str = sys.platform
#: macOS has `fork`, but its own libraries don't survive one.
CAN_FORK_WORKERS = NAME == "linux"
CAN_LEND_TERMINAL = NAME != "win32"
#: Windows names its interfaces in the user's language.
LOOPBACK_INTERFACE = {"win32": None, "darwin": "lo0"}.get(NAME, "lo")

# Files

#: Without it, Windows turns each "\n" that is written into "\r\n".
O_BINARY: int = getattr(os, "O_BINARY", 0)
O_NOCTTY: int = getattr(os, "O_NOCTTY", 0)
#: Opens neither a link nor a pipe that someone has put in a file's place.
O_SAFE_READ: int = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
_PAUSES_WHILE_IN_USE = (0.001, 0.004, 0.015, 0.03, 0.05, 0.1)


def retry_while_in_use(change: Callable[[], object]) -> None:
    """Windows refuses to remove or replace a file that is open, be it for a moment in a virus scanner."""
    for pause in _PAUSES_WHILE_IN_USE:
        with contextlib.suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    change()


def remove_file(path: "os.PathLike[str]") -> None:
    with contextlib.suppress(FileNotFoundError):
        retry_while_in_use(lambda: os.unlink(path))


def shared_temporary_folder() -> str:
    """One for all users of the host. On Windows, each has their own."""
    import tempfile

    return "/tmp" if sys.platform != "win32" and os.access("/tmp", os.W_OK) else tempfile.gettempdir()


def let_everyone_read(descriptor: int) -> None:
    if sys.platform != "win32":
        os.fchmod(descriptor, 0o644)


def path_for_narrow_open(path: str) -> str | bytes:
    """For C++ that hands a path to `open`, which Windows reads in its code page and not as UTF-8.

    The file's folder must exist, and its own name must be ASCII.
    """
    if sys.platform != "win32" or path.isascii():
        return path
    import win32api

    folder, name = os.path.split(path)
    try:
        # A drive need not keep short names. The long one comes back then.
        return os.path.join(win32api.GetShortPathName(folder), name).encode("mbcs")
    except (UnicodeEncodeError, win32api.error):
        raise OSError(f"torch can't open a file in {folder}. Set TEMP and --basetemp to ASCII paths.") from None


# Sockets

#: Then a process that exits resets its connections, and that discards what its peers have not yet read.
SOCKETS_ARE_TCP = NAME == "win32" or not hasattr(_socket, "socketpair")
_CONNECT_TIMEOUT = 60.0


def socket_pair() -> tuple[_socket.socket, _socket.socket]:
    """Not by `socket.socketpair`, whose own TCP pair goes through names that tests mock."""
    if sys.platform != "win32" and not SOCKETS_ARE_TCP:
        return _socket.socketpair()
    with contextlib.closing(_socket.socket()) as listener:
        listener.settimeout(_CONNECT_TIMEOUT)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        one = _socket.socket()
        one.connect(listener.getsockname())
        handle, address = listener._accept()  # type: ignore[attr-defined]
    pair = one, _socket.socket(fileno=handle)
    if address != one.getsockname():
        for end in pair:
            end.close()
        raise ConnectionError(f"another process has connected to our port, from {address}")
    for end in pair:
        end.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    return pair


def keep_from_children(connection: _socket.socket) -> None:
    if sys.platform == "win32":
        os.set_handle_inheritable(connection.fileno(), False)
    else:
        os.set_inheritable(connection.fileno(), False)


# Processes


def start_python(
    arguments: Sequence[str],
    connections: Sequence[_socket.socket],
    environment: Mapping[str, str] | None,
    **streams: Any,
) -> "Popen[bytes]":
    """Out of reach of the terminal's Ctrl-C. It gets the connections by calling `given_socket`, in their order."""
    import subprocess

    if sys.platform != "win32":
        return subprocess.Popen(
            [sys.executable, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[connection.fileno() for connection in connections],
            start_new_session=True,
            **streams,
        )
    # A venv's python.exe only starts the real one, whose pid we need. multiprocessing goes round it in the same way.
    real_python = sys._base_executable  # type: ignore[attr-defined, unused-ignore]  # seen for win32 alone
    venv = {} if real_python == sys.executable else {"__PYVENV_LAUNCHER__": sys.executable}
    process = subprocess.Popen(
        [real_python, *arguments],
        env={**(os.environ if environment is None else environment), **venv},
        stdin=subprocess.PIPE,
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
        **streams,
    )
    assert process.stdin is not None
    try:
        with process.stdin:  # an inherited handle need not work as a socket
            process.stdin.writelines(each.share(process.pid).hex().encode() + b"\n" for each in connections)
    except OSError:
        if process.poll() is None:  # otherwise, its exit status tells the story
            raise
    return process


def given_socket(descriptor: str) -> _socket.socket:
    """The next of the connections that `start_python` was given. `descriptor` is its number in the parent."""
    if sys.platform == "win32":
        return _socket.socket(fileno=bytes.fromhex(sys.stdin.readline()))
    return _socket.socket(fileno=int(descriptor))


def leave_parent() -> None:
    """Go on as a process that the parent's tests can't wait for, count or kill among its children."""
    if sys.platform != "win32" and os.fork():
        os._exit(0)


def wait_until_left(process: "Popen[bytes]", in_each_fork: Callable[[], None]) -> None:
    """For the parent of a process that calls `leave_parent`."""
    if sys.platform != "win32":
        process.wait()
        os.register_at_fork(after_in_child=in_each_fork)


def call_in_each_fork(function: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def has_lost_parent(parent: int) -> bool:
    """Windows goes on naming a dead parent."""
    return sys.platform != "win32" and os.getppid() != parent


def pid_namespace() -> str:
    """Name the set of processes among which this one's id is unique. Each container has its own."""
    if sys.platform != "linux":
        return ""
    parts = []
    with contextlib.suppress(OSError):  # a sandbox may hide either
        parts.append(os.readlink("/proc/self/ns/pid"))
    # Containers that have a kernel each, as Kata's do, number their namespaces alike.
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as boot:
        parts.append(boot.read().strip())
    return " ".join(parts)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Signals

#: 0 where there is none. Trainers claim SIGUSR1 and SIGUSR2 for schedulers, so a real-time signal is preferred.
DUMP_SIGNAL: int = 0
if sys.platform != "win32" and hasattr(faulthandler, "register"):
    DUMP_SIGNAL = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2


def dump_stacks_on_signal(descriptor: int) -> None:
    if sys.platform != "win32" and DUMP_SIGNAL:
        faulthandler.register(DUMP_SIGNAL, descriptor, all_threads=True)


def signal_main_thread(ident: int, number: int) -> None:
    if sys.platform == "win32":
        import _thread

        _thread.interrupt_main(signal.Signals(number))
    else:
        signal.pthread_kill(ident, number)  # unlike interrupt_main, this ends a sleep


# Descendants

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Descendants:
    """All that this process starts from now on, even those that leave their group or outlive their parent.

    macOS has no means to find one that has done both.
    """

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        if sys.platform == "win32":
            import win32api
            import win32job

            # The job ends its processes when this one ends, even if it is killed.
            self._job, kind = win32job.CreateJobObject(None, ""), win32job.JobObjectExtendedLimitInformation
            limits = win32job.QueryInformationJobObject(self._job, kind)
            limits["BasicLimitInformation"]["LimitFlags"] |= win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            win32job.SetInformationJobObject(self._job, kind, limits)
            win32job.AssignProcessToJobObject(self._job, win32api.GetCurrentProcess())

    def kill(self, worker: int) -> None:
        """The worker, and any that `sweep` would not find after its death."""
        if sys.platform == "linux":
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)
        else:
            self._kill_all()

    def sweep(self, worker: int, timeout: float) -> None:
        """End whatever the dead worker has left behind, and wait until it has gone."""
        if sys.platform != "linux" and sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(worker, signal.SIGKILL)
        deadline = time.monotonic() + timeout
        while self._any_left() and time.monotonic() < deadline:
            self._kill_all()
            time.sleep(0.005)

    def _any_left(self) -> bool:
        if sys.platform == "win32":
            return bool(self._pids())
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
        return True

    def _pids(self) -> set[int]:
        if sys.platform == "win32":
            import win32job

            return set(win32job.QueryInformationJobObject(self._job, win32job.JobObjectBasicProcessIdList)) - {
                os.getpid()
            }
        import psutil

        return {process.pid for process in psutil.Process().children(recursive=True)}

    def _kill_all(self) -> None:
        import psutil

        for pid in self._pids():
            with contextlib.suppress(psutil.Error):
                psutil.Process(pid).kill()


class ChildrenSince:
    """Whether this process has started another since this was made, told without touching that one."""

    def __init__(self) -> None:
        self._earlier = self._read()

    def were_started(self) -> bool:
        (work, living), (earlier_work, earlier_living) = self._read(), self._earlier
        return work != earlier_work or not living <= earlier_living

    @staticmethod
    def _read() -> tuple[int, set[str]]:
        """The page faults of the children that have ended, which Windows does not keep, and the ids of the others."""
        work = 0
        if sys.platform != "win32":
            import resource

            work = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        if sys.platform == "linux":  # psutil reads the status of every process on the machine, so it comes last
            try:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return work, set()
            with (
                contextlib.suppress(OSError),
                open(f"/proc/self/task/{os.getpid()}/children", encoding="ascii") as listing,
            ):
                return work, set(listing.read().split())
        import psutil

        return work, {str(child.pid) for child in psutil.Process().children()}


def die_with_parent() -> None:
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
