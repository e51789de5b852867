"""Telling a rank that is at fault from one that merely suffers from another's fault."""

import linecache
import os
import re

from pytest_hwmatrix._model.errors import members_of
from pytest_hwmatrix._model.places import is_raised_by_torch

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Connection refused|Socket closed|remote process exited|"
    r"ncclRemoteError|communicator was aborted|Timed out waiting \d+ms for (recv|send)|"
    r"Application timeout caused pair closure|Watchdog caught collective operation timeout",
    re.IGNORECASE,
)
_FRAME = re.compile(r'File "(?P<path>.*)", line (?P<line>\d+),? in (?P<function>\S+)')
#: The share of a core below which a process counts as asleep.
_IDLE = 0.05
_WAITING_PLACES = ("/torch/distributed/", "/torch/nn/parallel/", "/pytest_hwmatrix/_torch/private.py")


def has_lost_a_peer(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError for everything, so its words have to tell. Nobody else's count."""
    if members := members_of(error):
        return all(map(has_lost_a_peer, members))
    if isinstance(error, RuntimeError) and is_raised_by_torch(error) and tells_of_lost_peer(str(error)):
        return True
    return error.__cause__ is not None and has_lost_a_peer(error.__cause__)


def tells_of_lost_peer(error: str) -> bool:
    """For the words of a collective library."""
    return bool(_LOST_PEER.search(error))


def main_thread(stacks: str) -> list[tuple[str, int, str]]:
    """(path, line, function), innermost first, from faulthandler's dump. It lists the main thread last."""
    last = re.split(r"(?m)^(?:Current thread|Thread) 0x", stacks)[-1]
    return [(path.replace(os.sep, "/"), int(line), function) for path, line, function in _FRAME.findall(last)]


def is_asleep_in_torch(stacks: str, cpu_share: float) -> bool:
    """In a wait that no call of ours can see: a work's own, a functional collective's or that of DDP's backward."""
    frames = [frame for frame in main_thread(stacks) if "/pytest_hwmatrix/" not in frame[0]]
    if not frames or cpu_share > _IDLE:
        return False
    path, line, _ = frames[0]
    return "/torch/" in path or "wait(" in linecache.getline(path, line)


def is_waiting_for_peers(stacks: str) -> bool:
    paths = [path for path, _, _ in main_thread(stacks)]
    # A simulated device adds frames of ours on top.
    innermost = next((path for path in paths if "/pytest_hwmatrix/_simulate/" not in path), "")
    return any(place in innermost for place in _WAITING_PLACES)
