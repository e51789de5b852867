"""NCCL runs a rank's sends and receives on one communicator in the order of their calls, and only a batch's at once.

So two ranks that each receive and then send wait for ever, though neither call blocks, and though gloo would manage.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_hwmatrix._ranks.calls import Call

#: A message: its send and its receive by rank, as far as they have been called.
Message = dict[int, Call]


class Holdup(NamedTuple):
    rank: int
    later: Message
    earlier: Message


@dataclass
class _Queue:
    #: The last two steps, each one message or a batch.
    previous: list[Message] = field(default_factory=list)
    last: list[Message] = field(default_factory=list)
    is_in_batch: bool = False


class StreamOrder:
    def __init__(self) -> None:
        self._queues: dict[Hashable, _Queue] = {}
        #: By the id of each message that is not known to get through.
        self._holdups: dict[int, list[Holdup]] = {}

    def add(self, rank: int, message: Message) -> list[Holdup]:
        """Returns the circle of calls that wait for each other, if this rank's call closes one."""
        call = message[rank]
        queue = self._queues.setdefault((rank, call.group, call.peer if call.is_on_pair else None), _Queue())
        # Batches that follow each other are taken for one, which can hide a circle but not make one.
        if not (call.is_batched and queue.is_in_batch):
            queue.previous, queue.last = queue.last, []
        queue.last = [*(each for each in queue.last if id(each) in self._holdups), message]
        queue.is_in_batch = call.is_batched
        pending = [Holdup(rank, message, each) for each in queue.previous if id(each) in self._holdups]
        self._holdups.setdefault(id(message), []).extend(pending)
        return self._circle_through(message) if len(message) == 2 else []

    def _circle_through(self, start: Message) -> list[Holdup]:
        reached_by: dict[int, Holdup] = {}
        waiting, all_are_met = [start], True
        while waiting:
            for holdup in self._holdups.get(id(waiting.pop()), ()):
                if holdup.earlier is start:
                    circle = [holdup]
                    while circle[-1].later is not start:
                        circle.append(reached_by[id(circle[-1].later)])
                    return circle
                if reached_by.setdefault(id(holdup.earlier), holdup) is holdup:
                    waiting.append(holdup.earlier)
                    all_are_met = all_are_met and len(holdup.earlier) == 2
        for number in (id(start), *reached_by) if all_are_met else ():
            self._holdups.pop(number, None)
        return []
