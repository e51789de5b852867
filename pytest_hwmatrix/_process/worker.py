"""The start and the end of a worker process. Its job arrives as the first message."""

import _thread
import atexit
import contextlib
import faulthandler
import functools
import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from faulthandler import dump_traceback, dump_traceback_later
from os import fstat, ftruncate
from time import sleep
from typing import Any, NoReturn

from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._process.channel import Channel, Socket
from pytest_hwmatrix._system import DUMP_SIGNAL, O_BINARY, dump_stacks_on_signal, given_socket

#: The files in a worker's folder. The last two serve `answer_requests`.
STDOUT = "stdout"
STDERR = "stderr"
STACKS = "stacks"
REQUESTS = "requests"
STALLED_STACKS = "stalled-stacks"

_APPEND = os.O_WRONLY | os.O_APPEND | O_BINARY
_POLL_SECONDS = 0.1
_STALL_SECONDS = 1.5
_VENDOR_PACKAGES = {spec.module.partition(".")[0] for spec in BACKENDS.values() if spec.module}

_stacks_descriptor = 2
_vendors_exit_handlers: list[Callable[[], object]] = []


def main(channel: str, folder: str) -> NoReturn:
    """Work, in a new interpreter. The arguments come from its command line."""
    work(given_socket(channel), folder)


def work(connection: Socket, folder: str) -> NoReturn:
    """Receive a job, take on its environment, call its target and exit."""
    status = 1
    try:
        _redirect_output(folder)
        _forget_exit_handlers()
        channel = Channel(connection)
        job = channel.receive()
        if job is not None:
            set_environment(job["environment"])
            os.chdir(job["cwd"])
            module, function = job["target"].split(":")
            target = importlib.import_module(module)  # before the user's folders can shadow anything
            sys.path[:] = job["path"]
            getattr(target, function)(channel, job["payload"])
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        leave(status)


def set_environment(wanted: Mapping[str, str]) -> None:
    """Make this process's environment the wanted one, adding new names last.

    Go's runtime reads the array with which the process started. The C library edits that only until a name is added.
    """
    current = dict(os.environ)
    for name in current.keys() - wanted.keys():
        del os.environ[name]
    changed = {name: value for name, value in wanted.items() if name in current and current[name] != value}
    added = {name: value for name, value in wanted.items() if name not in current}
    os.environ.update(changed)
    os.environ.update(added)


def leave(status: int) -> NoReturn:
    """Exit without the interpreter's shutdown, which is slow with torch and can hang in a vendor's runtime."""
    flush_output()
    os._exit(status)


def flush_output() -> None:
    """Flush the standard streams, which a test may have closed or replaced."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def arm_stack_dumps() -> None:
    """Write every thread's stack on a crash or on request. Call it again after others have used faulthandler."""
    faulthandler.enable(_stacks_descriptor, all_threads=True)
    dump_stacks_on_signal(_stacks_descriptor)


def _redirect_output(folder: str) -> None:
    """Send standard output, standard error and stack dumps to their files in the worker's folder."""
    global _stacks_descriptor
    for name, descriptor in ((STDOUT, 1), (STDERR, 2)):
        opened = os.open(os.path.join(folder, name), _APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    for stream in (sys.stdout, sys.stderr):
        # Line by line, so that what a worker printed survives its crash.
        stream.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    _stacks_descriptor = os.open(os.path.join(folder, STACKS), _APPEND)
    arm_stack_dumps()
    if not DUMP_SIGNAL:
        answer_requests(folder, _stacks_descriptor)


def answer_requests(folder: str, stacks: int) -> None:
    """Start a thread that looks for requests for the stacks in a file, where no signal can ask for them.

    It can't answer while another thread holds the GIL. So it keeps putting off faulthandler's timer, which needs no
    GIL, and which writes to a file of its own once the thread has stalled.
    """
    requests = os.open(os.path.join(folder, REQUESTS), os.O_RDONLY | os.O_CREAT)
    stalled = os.open(os.path.join(folder, STALLED_STACKS), os.O_WRONLY | os.O_CREAT | os.O_APPEND | O_BINARY)
    _thread.start_new_thread(_answer, (requests, stacks, stalled))  # unknown to `threading`, whose threads tests count


def _answer(requests: int, stacks: int, stalled: int) -> NoReturn:
    """Dump the stacks whenever the file of requests grows.

    This calls only names that were bound on import, which a test's mocks can't replace.
    """
    answered = 0
    while True:
        dump_traceback_later(_STALL_SECONDS, file=stalled)
        ftruncate(stalled, 0)
        asked = fstat(requests).st_size
        if asked > answered:
            answered = asked
            dump_traceback(stacks, all_threads=True)
        sleep(_POLL_SECONDS)


@contextlib.contextmanager
def noting_vendors_exit_handlers() -> Iterator[None]:
    """Note the atexit handlers that vendors' packages register during a template's imports.

    Those handlers close what a fork has opened, so each fork needs them.
    """
    real_register = atexit.register

    def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = str(getattr(function, "__module__", ""))
        if module.partition(".")[0] in _VENDOR_PACKAGES:
            _vendors_exit_handlers.append(functools.partial(function, *args, **kwargs))
        return real_register(function, *args, **kwargs)

    atexit.register = register
    try:
        yield
    finally:
        atexit.register = real_register


def _forget_exit_handlers() -> None:
    """Drop the inherited atexit handlers, except the vendors'. They would clean up the template's resources."""
    atexit._clear()
    for handler in _vendors_exit_handlers:
        atexit.register(handler)


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
