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

STDOUT, STDERR, STACKS = "stdout", "stderr", "stacks"
_APPEND = os.O_WRONLY | os.O_APPEND | O_BINARY
_stacks_descriptor = 2
REQUESTS, STALLED_STACKS = "requests", "stalled-stacks"
_POLL = 0.1
_STALL = 1.5
_VENDORS = {spec.module.partition(".")[0] for spec in BACKENDS.values() if spec.module}
_of_vendors: list[Callable[[], object]] = []


def main(channel: str, folder: str) -> NoReturn:
    work(given_socket(channel), folder)


def work(connection: Socket, folder: str) -> NoReturn:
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
    """Go's runtime reads the array with which the process started. The C library edits that until a name is added."""
    found = dict(os.environ)
    for name in found.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(sorted(wanted.items() - found.items(), key=lambda variable: variable[0] not in found))


def leave(status: int) -> NoReturn:
    """Exit without the interpreter's shutdown, which is slow with torch and can hang in a vendor's runtime."""
    flush_output()
    os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def arm_stack_dumps() -> None:
    """Write every thread's stack on a crash or on request. Call it again after others have used faulthandler."""
    faulthandler.enable(_stacks_descriptor, all_threads=True)
    dump_stacks_on_signal(_stacks_descriptor)


def _redirect_output(folder: str) -> None:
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
    """Where no signal can ask for the stacks, a thread looks for requests in a file.

    It can't answer while another holds the GIL. So it keeps putting off faulthandler's timer, which needs no GIL,
    and which writes to a file of its own once the thread has stalled.
    """
    requests = os.open(os.path.join(folder, REQUESTS), os.O_RDONLY | os.O_CREAT)
    stalled = os.open(os.path.join(folder, STALLED_STACKS), os.O_WRONLY | os.O_CREAT | os.O_APPEND | O_BINARY)
    _thread.start_new_thread(_answer, (requests, stacks, stalled))  # unknown to `threading`, whose threads tests count


def _answer(requests: int, stacks: int, stalled: int) -> NoReturn:
    """It calls only names that were bound on import, which a test's mocks can't replace."""
    answered = 0
    while True:
        dump_traceback_later(_STALL, file=stalled)
        ftruncate(stalled, 0)
        if (asked := fstat(requests).st_size) > answered:
            answered = asked
            dump_traceback(stacks, all_threads=True)
        sleep(_POLL)


@contextlib.contextmanager
def noting_vendors_exit_handlers() -> Iterator[None]:
    """Around a template's imports. Those handlers close what a fork has opened, so each fork needs them."""
    real_register = atexit.register

    def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if str(getattr(function, "__module__", "")).partition(".")[0] in _VENDORS:
            _of_vendors.append(functools.partial(function, *args, **kwargs))
        return real_register(function, *args, **kwargs)

    atexit.register = register
    try:
        yield
    finally:
        atexit.register = real_register


def _forget_exit_handlers() -> None:
    """A fork's others would clean up what belongs to its template."""
    atexit._clear()
    for handler in _of_vendors:
        atexit.register(handler)


def run_exit_handlers() -> None:
    atexit._run_exitfuncs()
