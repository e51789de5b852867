"""Finds sends and receives that wait behind each other in a circle.

NCCL runs a rank's sends and receives on one communicator in the order of their calls, and only a batch's at once.
So two ranks that each receive and then send wait for ever, though neither call blocks, and though gloo would manage.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_hwmatrix._ranks.calls import Call

#: A send and its receive by rank, as far as they have been called. It is known by its identity.
Transfer = dict[int, Call]


class Holdup(NamedTuple):
    """On this rank, the later transfer can't start until the earlier one is through."""

    rank: int
    later: Transfer
    earlier: Transfer


@dataclass
class _Queue:
    """The last two steps of one rank on one communicator. A step is one transfer, or a batch."""

    previous: list[Transfer] = field(default_factory=list)
    last: list[Transfer] = field(default_factory=list)
    is_in_batch: bool = False


class StreamOrder:
    """Keeps track of which transfers wait behind which."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, _Queue] = {}
        #: What holds up each transfer that is not known to get through, by its id.
        self._holdups: dict[int, list[Holdup]] = {}

    def add(self, rank: int, transfer: Transfer) -> list[Holdup]:
        """Add this rank's call. Return the circle of calls that wait for each other, if it closes one."""
        call = transfer[rank]
        communicator = (call.group, call.peer if call.is_on_pair else None)
        queue = self._queues.setdefault((rank, communicator), _Queue())
        # Batches that follow each other are taken for one, which can hide a circle but not make one.
        if not (call.is_batched and queue.is_in_batch):
            queue.previous = queue.last
            queue.last = []
        queue.last = [*self._pending(queue.last), transfer]
        queue.is_in_batch = call.is_batched
        holdups = [Holdup(rank, transfer, earlier) for earlier in self._pending(queue.previous)]
        self._holdups.setdefault(id(transfer), []).extend(holdups)
        return self._circle_through(transfer) if _has_both_ends(transfer) else []

    def _pending(self, transfers: list[Transfer]) -> list[Transfer]:
        return [transfer for transfer in transfers if id(transfer) in self._holdups]

    def _circle_through(self, start: Transfer) -> list[Holdup]:
        """Search all that holds up `start` for a way back to it. Forget the transfers that are sure to get through."""
        reached_by: dict[int, Holdup] = {}
        to_visit = [start]
        while to_visit:
            transfer = to_visit.pop()
            for holdup in self._holdups.get(id(transfer), ()):
                if holdup.earlier is start:
                    circle = [holdup]
                    while circle[-1].later is not start:
                        circle.append(reached_by[id(circle[-1].later)])
                    return circle
                if id(holdup.earlier) not in reached_by:
                    reached_by[id(holdup.earlier)] = holdup
                    to_visit.append(holdup.earlier)
        if all(_has_both_ends(holdup.earlier) for holdup in reached_by.values()):
            for identity in (id(start), *reached_by):
                self._holdups.pop(identity, None)
        return []


def _has_both_ends(transfer: Transfer) -> bool:
    return len(transfer) == 2
