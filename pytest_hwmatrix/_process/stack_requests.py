"""A worker's stacks where no signal can ask for them: a thread in the worker looks for requests in a file.

That thread can't answer while another holds the GIL. So it keeps putting off faulthandler's timer, which needs no GIL,
and which writes to a file of its own once the thread has stalled.
"""

import _thread
import os
from faulthandler import dump_traceback, dump_traceback_later
from os import fstat, ftruncate
from time import sleep
from typing import NoReturn

from pytest_hwmatrix._system import O_BINARY

REQUESTS, STALLED_STACKS = "requests", "stalled-stacks"
_POLL = 0.1
_STALL = 1.5


def answer_requests(folder: str, stacks: int) -> None:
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
