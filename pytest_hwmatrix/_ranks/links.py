"""How a watcher reaches ranks. A link carries events and measurements, and decides nothing."""

import abc
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pytest_hwmatrix._process.child import Child, dump_stacks, wait_for_any
from pytest_hwmatrix._ranks import protocol
from pytest_hwmatrix._ranks.event_log import EventReader
from pytest_hwmatrix._ranks.protocol import Event, from_line, to_line
from pytest_hwmatrix._ranks.results import RankResult, TeamResult

if TYPE_CHECKING:  # it imports torch
    from pytest_hwmatrix._ranks.group import Exchange

#: These concern only the rank's own owner.
_NOT_RELAYED = (protocol.Logged, protocol.LoggedLive, protocol.WantsTerminal, protocol.ReturnsTerminal)


class Link(abc.ABC):
    """A watcher's way to the ranks of one group. The defaults are for a link that only reads."""

    #: The ranks that this watcher waits for, and can inspect. Any others have watchers of their own.
    own_ranks: Sequence[int] = ()

    @abc.abstractmethod
    def read(self, rank: int) -> list[Event]:
        """Return the new events of any rank of the group."""

    def wait(self, ranks: Sequence[int], seconds: float) -> None:
        """Return when it is worth reading again, which is usually after these seconds at the latest."""
        time.sleep(seconds)

    def stacks(self, ranks: Sequence[int]) -> list[str]:
        """Return the stacks of some of the own ranks, as faulthandler writes them."""
        return ["" for _ in ranks]

    def cpu_seconds(self, rank: int) -> float:
        """Return how much CPU time one of the own ranks has used."""
        return 0.0

    def publish(self, rank: int, event: Event) -> None:  # noqa: B027 - most ranks have no other watcher
        """Tell the group's other watchers what this one has found out about one of its own ranks."""

    def agree_on(self, result: TeamResult) -> TeamResult:
        """Return the result, completed with what the other watchers know of their ranks."""
        return result


class ChildLink(Link):
    """The link to ranks that this process has started. Each is a supervised child with an event log."""

    def __init__(self, children: Mapping[int, Child], logs: Mapping[int, EventReader]) -> None:
        """Both mappings are by rank."""
        self.own_ranks = list(children)
        self._children = children
        self._logs = logs
        self._dead: set[int] = set()

    def wait(self, ranks: Sequence[int], seconds: float) -> None:
        wait_for_any([self._children[rank] for rank in ranks], time.monotonic() + seconds)

    def read(self, rank: int) -> list[Event]:
        child = self._children[rank]
        # Its messages only wake us. The poll comes first, so that the log is complete if the child has ended.
        child.poll()
        events = self._logs[rank].new_events()
        if child.ended and rank not in self._dead:
            self._dead.add(rank)
            events.append(protocol.Died(child.ending(), child.new_stacks()))
        return events

    def stacks(self, ranks: Sequence[int]) -> list[str]:
        return dump_stacks([self._children[rank] for rank in ranks])

    def cpu_seconds(self, rank: int) -> float:
        return self._children[rank].cpu_seconds()


class Peers(NamedTuple):
    """The way to the other processes of a torchrun job, for one test."""

    exchange: "Exchange"
    #: The prefix of this test's keys in the store.
    topic: str
    #: How long to wait for their results.
    patience: float


class TorchrunLink(Link):
    """The link of one of torchrun's processes. It owns one rank, and trades events through the job's store."""

    def __init__(self, own: ChildLink, peers: Peers) -> None:
        self.own_ranks = own.own_ranks
        self._own = own
        self._peers = peers
        #: A rank's events travel in numbered batches. This counts those posted for our rank, and read for the others.
        self._batches = [0] * peers.exchange.job.world_size

    def wait(self, ranks: Sequence[int], seconds: float) -> None:
        self._own.wait(ranks, seconds)

    def read(self, rank: int) -> list[Event]:
        if rank not in self.own_ranks:
            return self._fetch(rank)
        events = self._own.read(rank)
        self._post(rank, [event for event in events if not isinstance(event, _NOT_RELAYED)])
        return events

    def stacks(self, ranks: Sequence[int]) -> list[str]:
        return self._own.stacks(ranks)

    def cpu_seconds(self, rank: int) -> float:
        return self._own.cpu_seconds(rank)

    def publish(self, rank: int, event: Event) -> None:
        self._post(rank, [event])

    def agree_on(self, result: TeamResult) -> TeamResult:
        """Return the same result in every process: each rank's as its own owner has it."""
        exchange, topic, patience = self._peers
        own_part = result._replace(ranks=[result.ranks[exchange.job.rank]])
        lines = exchange.gather(f"{topic}/result", to_line(own_part), patience)
        parts = [_part_of(rank, line) for rank, line in zip(result.ranks, lines, strict=True)]
        return TeamResult(
            ranks=[part.ranks[0] for part in parts],
            timeout=next((part.timeout for part in parts if part.timeout), None),
            disagreement=next((part.disagreement for part in parts if part.disagreement), None),
        )

    def _next_key(self, rank: int) -> str:
        return f"{self._peers.topic}/events/{rank}/{self._batches[rank]}"

    def _post(self, rank: int, events: list[Event]) -> None:
        if events:
            self._peers.exchange.post(self._next_key(rank), [to_line(event) for event in events])
            self._batches[rank] += 1

    def _fetch(self, rank: int) -> list[Event]:
        events: list[Event] = []
        while batch := self._peers.exchange.peek(self._next_key(rank)):
            events += map(from_line, batch)
            self._batches[rank] += 1
        return events


def _part_of(rank: RankResult, line: str | None) -> TeamResult:
    """Return what a rank's owner has posted about it, or the result of a rank whose owner has posted nothing."""
    if line is None:
        return TeamResult([RankResult(rank=rank.rank, device=rank.device, started=True, death="stopped answering")])
    part: TeamResult = from_line(line)
    return part
