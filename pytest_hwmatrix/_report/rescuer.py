"""A small process that waits for pytest to die, and then turns its journal into its reports.

A signal handler could not do this: nothing runs after SIGKILL, and a hung kernel never returns to Python.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_hwmatrix._process.channel import Channel, Socket, socket_pair
from pytest_hwmatrix._process.interpreter import start_interpreter

_OWNER_POLL = 0.5


class Rescuer:
    def __init__(self, run_id: str, journal: Path, reports: Sequence[Path]) -> None:
        self._control, far_end = socket_pair()
        arguments = [str(os.getpid()), run_id, str(journal), *map(str, reports)]
        # It shares pytest's output, so whoever reads that to its end finds the reports written.
        with contextlib.closing(far_end):
            self._process = start_interpreter(__name__, [far_end], arguments)

    def stop(self, *, rescue: bool) -> None:
        if not rescue:
            self._process.kill()
        Channel(self._control).close()
        self._process.wait()


def main(control: str, owner: str, run_id: str, journal: str, *reports: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a CI job's time limit may send it to every process
    channel = Channel(Socket(fileno=int(control)))
    while not channel.has_lost(int(owner)):
        channel.receive(_OWNER_POLL)
    _write_reports(run_id, Path(journal), list(map(Path, reports)))


def _write_reports(run_id: str, journal: Path, reports: list[Path]) -> None:
    from pytest_hwmatrix._model.errors import InputError
    from pytest_hwmatrix._report.journal import journal_of, recover
    from pytest_hwmatrix._report.output import write_run

    try:
        document = recover(journal, run_id)
        if document is None:  # a later run has taken over these paths
            return
        for path in reports:
            write_run(document, path)
    except InputError as error:
        sys.exit(f"hwmatrix: {error}")
    for path in reports:
        journal_of(path).unlink(missing_ok=True)
