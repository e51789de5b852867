"""In a process that a test has started: notes its use of a device, its limits and the exception that it dies of.

This runs at the start of each Python child, so it imports little until it has something to note.
"""

import atexit
import functools
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from pytest_hwmatrix._model.variables import FOLLOWED_VARIABLE
from pytest_hwmatrix._simulate.children import EVENTS_FILE, FLAGS_FILE, HAS_NEWS, starting
from pytest_hwmatrix._system import call_in_each_fork

__tracebackhide__ = True


class _ThisProcess:
    #: Where it notes things, if it is a child.
    folder: str | None = None
    #: The folder of its own children, if it runs tests.
    own_folder: str | None = None
    #: The simulated device's way to set a flag at each use, once torch is imported.
    report_use: Callable[[mmap.mmap], None] | None = None
    #: Told how it ends: True if that is by an exception.
    at_end: Callable[[bool], None] | None = None


this = _ThisProcess()


def start() -> None:
    """From `sitecustomize`, and again when torch is imported, in case the project has one of its own."""
    if this.folder is None and this.own_folder is None and os.environ.get(FOLLOWED_VARIABLE):
        starting.pass_on()
        _follow_forks()
        _become_child(os.environ[FOLLOWED_VARIABLE])
        if "--multiprocessing-fork" in sys.orig_argv:
            follow_multiprocessing()


def follow_children(folder: str | None) -> None:
    """In the process that runs the tests. None ends it."""
    this.own_folder = folder
    if folder is None:
        os.environ.pop(FOLLOWED_VARIABLE, None)
        starting.stop_passing_on()
        return
    os.environ[FOLLOWED_VARIABLE] = folder
    starting.pass_on()
    _follow_forks()
    follow_multiprocessing()


def with_device(report_use: Callable[[mmap.mmap], None]) -> None:
    """Once torch is imported."""
    import torch

    from pytest_hwmatrix._torch.private import before_default_group

    def join(store: Any, rank: int, size: int) -> None:
        if this.folder is not None and size > 1 and os.path.isdir(this.folder):
            from pytest_hwmatrix._simulate.children import rank as as_rank

            if this.at_end is not None:
                this.at_end(False)
            name, this.at_end = as_rank.join(this.folder, store, rank, size)
            note("job", [name, size])

    is_new, this.report_use = this.report_use is None, report_use
    start()
    follow_multiprocessing()
    if is_new and torch.distributed.is_available():
        before_default_group(join)
    if this.folder is not None:
        _follow_device(this.folder)


def note(kind: str, content: Any) -> None:
    from pathlib import Path

    from pytest_hwmatrix._ranks.results import TrailWriter

    if this.folder is not None and os.path.isdir(this.folder):  # it may outlive the whole run
        with closing(TrailWriter(Path(this.folder, EVENTS_FILE))) as events:
            events.note(kind, content)
        with Path(this.folder, FLAGS_FILE).open("r+b") as flags:
            flags.seek(HAS_NEWS)
            flags.write(b"\1")


def _become_child(folder: str) -> None:
    this.folder, this.own_folder, this.at_end = folder, None, None
    _watch_the_end()
    _follow_device(folder)


def _follow_device(folder: str) -> None:
    if this.report_use is not None and os.path.isdir(folder):
        from pytest_hwmatrix._simulate import limits

        limits.take_raised()  # a fork has its parent's
        limits.forward = note
        with open(os.path.join(folder, FLAGS_FILE), "r+b") as file:
            this.report_use(mmap.mmap(file.fileno(), 0))


@functools.cache
def _follow_forks() -> None:
    def in_fork() -> None:
        if folder := this.own_folder or this.folder:
            _become_child(folder)
            if "multiprocessing.process" in sys.modules:
                follow_multiprocessing()

    call_in_each_fork(in_fork)


@functools.cache
def _watch_the_end() -> None:
    stock = sys.excepthook

    def note_and_show(kind: Any, error: BaseException, frames: Any) -> None:
        _note_end(error)
        stock(kind, error, frames)

    sys.excepthook = note_and_show
    atexit.register(_note_end, None)


@functools.cache
def follow_multiprocessing() -> None:
    """Its processes pass neither `sys.excepthook` nor `atexit`."""
    from multiprocessing.process import BaseProcess

    bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

    def run_noting_end(run: Callable[[], None]) -> None:
        try:
            run()
        except BaseException as error:
            # `torch.multiprocessing.spawn` exits while it handles the exception.
            _note_end(error.__context__ if isinstance(error, SystemExit) else error)
            raise
        _note_end(None)

    def bootstrap_noting_end(process: Any, *args: Any, **options: Any) -> Any:
        start()
        process.run = functools.partial(run_noting_end, process.run)
        return bootstrap(process, *args, **options)

    BaseProcess._bootstrap = bootstrap_noting_end  # type: ignore[attr-defined]
    BaseProcess.start = starting.in_own_environment()(BaseProcess.start)  # type: ignore[method-assign]


def _note_end(error: BaseException | None) -> None:
    if this.folder is None:
        return
    if this.report_use is not None:
        from pytest_hwmatrix._simulate import limits

        for needed in limits.take_raised():
            note("limit", needed)
    if this.at_end is not None:
        at_end, this.at_end = this.at_end, None
        at_end(error is not None)
    if isinstance(error, Exception):
        from pytest_hwmatrix._simulate.children.deaths import Death

        note("death", Death.of(error)._asdict())
