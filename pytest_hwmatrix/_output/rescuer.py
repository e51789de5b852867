"""A small process that waits for pytest to die, and then turns its journal into its reports.

A signal handler could not do this: nothing runs after SIGKILL, and a hung kernel never returns to Python.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._process.child import start_interpreter
from pytest_hwmatrix._system import given_socket, leave_parent, remove_file, socket_pair, wait_until_left

#: This is long enough for a large HTML report, which pytest waits for if it has given up.
_WRITING_TIMEOUT = 60.0
_EXIT_TIMEOUT = 5.0


class Rescuer:
    """pytest's handle on the rescuing process, which it starts."""

    def __init__(self, run_id: str, journal: Path, reports: Sequence[Path]) -> None:
        own_end, far_end = socket_pair()
        self._channel = Channel(own_end)
        # It shares pytest's output, so whoever reads that to its end finds the reports written.
        with contextlib.closing(far_end):
            self._process = start_interpreter(__name__, [far_end], [run_id, str(journal), *map(str, reports)])
        wait_until_left(self._process, in_each_fork=own_end.close)  # or a fork would hide our death

    def stop(self, *, rescue: bool) -> None:
        """End the process, and wait for that. With `rescue`, it first writes the reports from the journal."""
        self._channel.send(rescue=rescue)
        self._channel.receive(_WRITING_TIMEOUT)
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT)


def main(descriptor: str, run_id: str, journal: str, *reports: str) -> NoReturn:
    """Run as the rescuer: wait for pytest's order, or for its death, which closes the channel."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a CI job's time limit may send it to every process
    leave_parent()
    channel = Channel(given_socket(descriptor))
    order = channel.receive()
    if order is None or order["rescue"]:
        _write_reports(run_id, Path(journal), list(map(Path, reports)))
    os._exit(0)


def _write_reports(run_id: str, journal: Path, reports: list[Path]) -> None:
    """Write the reports from this run's journal, and remove the journals."""
    # Every run with a report starts this process, and few need a rescue. So it starts without these.
    from pytest_hwmatrix._output.writing import write_report
    from pytest_hwmatrix._report.run import journals_of, recover

    try:
        document = recover(journal, run_id)
        if document is None:  # a later run has taken over these paths
            return
        for path in reports:
            write_report(document, path, "run")
    except InputError as error:
        sys.exit(f"hwmatrix: {error}")
    for path in journals_of(reports):
        remove_file(path)
