"""Under torchrun a rank has no parent of ours, so a thread gives up on its test when there is no hope."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from pytest_hwmatrix._system import DUMP_SIGNAL, signal_main_thread

_POLL = 0.2
# After this, the rank is beyond interrupting. It exits, and torchrun ends the job.
_LAST_CHANCE = 30.0
_SIGNAL = DUMP_SIGNAL or signal.SIGTERM


@contextlib.contextmanager
def watchdog(
    should_stop: Callable[[str], bool],
    on_stop: Callable[[], None],
    interruption: BaseException,
    timeout: float,
    say: Callable[[str], None],
) -> Iterator[None]:
    """`should_stop` is given the main thread's stack. Then `interruption` is raised in the main thread."""
    done, main = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        __tracebackhide__ = True
        if not done.is_set() and _is_in_test(sys._getframe()):
            raise interruption

    def watch() -> None:
        while not should_stop(_stack_of(main)):
            if done.wait(_POLL):
                return
        on_stop()
        while not done.is_set():
            signal_main_thread(main, _SIGNAL)
            done.wait(10 * _POLL)

    previous = signal.signal(_SIGNAL, interrupt)
    thread = threading.Thread(target=watch, name="hwmatrix-watchdog", daemon=True)
    with last_resort(timeout, say):  # running already, since `on_stop` can hang too
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            signal.signal(_SIGNAL, previous or signal.SIG_DFL)


@contextlib.contextmanager
def last_resort(seconds: float, say: Callable[[str], None]) -> Iterator[None]:
    """The process exits if it is still inside well after that time."""
    main = threading.get_ident()

    def give_up() -> None:
        for line in ["this rank can't be interrupted, and exits.", *_stack_of(main).splitlines()]:
            say(line)
        os._exit(1)

    timer = threading.Timer(min(seconds + _LAST_CHANCE, threading.TIMEOUT_MAX), give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _is_in_test(frame: object) -> bool:
    """Between a test's phases, an exception would end the whole session."""
    phases = ("pytest_runtest_setup", "pytest_runtest_call", "pytest_runtest_teardown")
    return any(each.f_code.co_name in phases for each, _ in traceback.walk_stack(frame))  # type: ignore[arg-type]


def _stack_of(thread: int) -> str:
    """In faulthandler's form."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return "".join(
        f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n' for frame, line in frames
    )
