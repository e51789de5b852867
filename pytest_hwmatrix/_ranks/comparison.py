"""Follows the collectives of one test's ranks: which calls meet, who waits for whom, and what can never finish."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_hwmatrix._model.backends import is_nccl
from pytest_hwmatrix._model.words import name_ranks
from pytest_hwmatrix._ranks.calls import Call, difference, side_by_side
from pytest_hwmatrix._ranks.ordering import Holdup, StreamOrder
from pytest_hwmatrix._ranks.results import Disagreement, When

#: How long ranks that wait for each other have to be silent. A library's buffers may yet let them through.
STANDSTILL = 2.0
_RULE_OF_ORDER = (
    "NCCL runs a rank's sends and receives one after the other, even asynchronous ones. "
    "Put them into one batch_isend_irecv, or have one rank send first and its peer receive first."
)
_RULE_OF_BATCHES = (
    "On a group that is bound to no device, NCCL gives a batch another communicator than a plain call. "
    "Use batch_isend_irecv on both ranks or on neither, or pass device_id to init_process_group."
)


@dataclass(eq=False)
class _Meeting:
    """The nth call of each member in one sequence, such as a group's collectives."""

    members: frozenset[int]
    calls: dict[int, Call] = field(default_factory=dict)
    #: The members whose earlier calls don't hold this one up.
    arrived: set[int] = field(default_factory=set)


class _Step(NamedTuple):
    #: None where the rank waits for its device, and so for all that it has queued there.
    meeting: _Meeting | None
    blocks: bool


@dataclass
class _Progress:
    #: The last call, until it is sure that the library has taken it.
    held: list[Any] = field(default_factory=list)
    #: From the first one that is held up.
    steps: collections.deque[_Step] = field(default_factory=collections.deque)
    queued: list[_Meeting] = field(default_factory=list)
    counts: collections.Counter[Hashable] = field(default_factory=collections.Counter)
    last: Call | None = None
    when: When = "setup"
    has_failed: bool = False
    has_ended: bool = False
    #: It has been seen asleep in torch since its last call, so it waits for one of its asynchronous ones.
    is_asleep: bool = False
    #: It has other threads, which may yet make the call that is missing.
    has_threads: bool = False


class Comparison:
    def __init__(self, devices: Sequence[str]) -> None:
        self._devices = devices
        self._ranks = [_Progress() for _ in devices]
        self._open: dict[tuple[Hashable, int], _Meeting] = {}
        self._mismatched: list[tuple[_Meeting, str]] = []
        self._order, self._circle = StreamOrder(), list[Holdup]()
        #: The (group, rank) pairs with a receive from anybody, whose messages can be counted but not paired.
        self._takes_any: set[tuple[str, int | None]] = set()
        self._undelivered: collections.Counter[tuple[str, int | None]] = collections.Counter()

    def take(self, rank: int, events: Sequence[Any], *, is_last: bool = False) -> None:
        """The (kind, content) pairs of a rank's trail since the last time, if any."""
        progress = self._ranks[rank]
        if not (events or progress.held):
            return
        holds_back = bool(events) and events[-1][0] == "call" and not is_last
        events = [*progress.held, *events]
        progress.held = [events.pop()] if holds_back else []
        withdrawn = {content for kind, content in events if kind == "withdrawn"}
        for kind, content in events:
            if kind == "call" and content["number"] not in withdrawn:
                self._add(rank, Call(**content, when=progress.when, is_excused=progress.has_failed))
            elif kind == "withdrawn" and progress.last is not None and progress.last.number == content:
                self._withdraw(rank, progress.last)
            elif kind == "synchronize":
                progress.steps.append(_Step(None, blocks=True))
            elif kind == "asleep":
                progress.is_asleep = content
            elif kind == "threads":
                progress.has_threads = content
            elif kind == "phase":
                progress.has_failed = progress.has_failed or not content["passed"]
                progress.when = "call" if content["when"] == "setup" and content["passed"] else "teardown"
                progress.has_ended = content["when"] == "teardown"
        while any([self._advance(each) for each in range(len(self._ranks))]):  # noqa: C419 - all get their turn
            pass

    @property
    def is_in_step(self) -> bool:
        """Nothing is left that the next test's calls would meet."""
        is_given_up = any(call.gives_up for meeting in self._open.values() for call in meeting.calls.values())
        return not (self._unmet() or self._mismatched or self._circle or is_given_up or any(self._undelivered.values()))

    def disagreement(self, silence: float = 0.0) -> Disagreement | None:
        """`silence` is how long no rank has issued anything."""
        for meeting, problem in self._mismatched:
            if not any(call.is_excused for call in meeting.calls.values()):
                return side_by_side(problem, meeting.calls, {}, self._devices)
        if self._circle and not any(each.later[each.rank].is_excused for each in self._circle):
            return self._describe_circle()
        passed = {rank for rank, each in enumerate(self._ranks) if each.has_ended and not each.has_failed}
        for meeting in self._unmet():
            gone = (meeting.members & passed) - meeting.calls.keys()
            if gone and not any(call.is_excused for call in meeting.calls.values()):
                problem = (
                    f"{name_ranks(gone)} ended the test without meeting the "
                    f"{next(iter(meeting.calls.values())).operation} of {name_ranks(meeting.calls)}"
                )
                others = {rank: self._ranks[rank].last for rank in gone}
                return self._across_communicators() or side_by_side(problem, meeting.calls, others, self._devices)
        if silence >= STANDSTILL and (stuck := self._deadlocked()):
            calls = {rank: self._waits(rank)[0].calls[rank] for rank in stuck}
            problem = "the ranks wait for each other, as their calls differ in order or in group: " + "; ".join(
                f"rank {rank} in {call.operation} for {name_ranks(self._missing(rank))}" for rank, call in calls.items()
            )
            return self._across_communicators() or side_by_side(problem, calls, {}, self._devices)
        return None

    def _describe_circle(self) -> Disagreement:
        holdups = sorted(self._circle, key=lambda each: each.rank)
        problem = "these calls wait for each other, as they are in no batch_isend_irecv: " + "; ".join(
            f"on rank {rank}, the {later[rank].operation} at {later[rank].place} waits behind "
            f"the {earlier[rank].operation} at {earlier[rank].place}"
            for rank, later, earlier in holdups
        )
        calls = {each.rank: each.earlier[each.rank] for each in holdups}
        return side_by_side(problem, calls, {}, self._devices, _RULE_OF_ORDER)

    def _across_communicators(self) -> Disagreement | None:
        """The reason why calls go unmet, if it is that a send and its receive miss each other."""
        unmet = [each for meeting in self._unmet() for each in meeting.calls.items() if each[1].is_point_to_point]
        on_pairs = {(rank, call.peer, call.group, call.operation): call for rank, call in unmet if call.is_on_pair}
        for rank, call in unmet:
            plain = on_pairs.get((call.peer or 0, rank, call.group, "recv" if call.operation == "send" else "send"))
            if plain is not None and not call.is_on_pair:
                problem = (
                    f"rank {rank}'s {call.operation} at {call.place} is in a batch_isend_irecv, and rank {call.peer}'s "
                    f"{plain.operation} at {plain.place} is not, so they never meet"
                )
                return side_by_side(problem, {rank: call, call.peer or 0: plain}, {}, self._devices, _RULE_OF_BATCHES)
        return None

    def has_unmet_calls(self, rank: int) -> bool:
        return bool(self._unmet_of(rank))

    def is_ahead(self, rank: int) -> bool:
        """Whether it waits for the others, and not they for it. With NCCL, its stack does not show that."""
        is_behind = any(rank in meeting.members and rank not in meeting.calls for meeting in self._unmet())
        is_mismatched = any(rank in meeting.calls for meeting, _ in self._mismatched)
        return is_mismatched or bool(self._waits(rank)) or (self.has_unmet_calls(rank) and not is_behind)

    def wait_of(self, rank: int) -> str | None:
        """Its first call that has not gone through, as a sentence."""
        for meeting, _ in self._mismatched:
            if rank in meeting.calls:
                return f"Its {meeting.calls[rank]} at {_place(meeting.calls[rank])} does not fit the others' calls."
        for meeting in self._awaited(rank) or self._unmet_of(rank):
            call = meeting.calls[rank]
            return f"Its {call} at {_place(call)} waits for {name_ranks(meeting.members - meeting.arrived)}."
        return None

    def _add(self, rank: int, call: Call) -> None:
        progress = self._ranks[rank]
        progress.last, progress.is_asleep, members = call, False, frozenset(call.members)
        sequence: Hashable = (call.group, members, call.library)
        if call.operation == "new_group":
            sequence = call.group
        elif call.is_point_to_point:
            sender, receiver = (rank, call.peer) if call.operation == "send" else (call.peer, rank)
            self._undelivered[call.group, receiver] += 1 if call.operation == "send" else -1
            if sender is None:
                self._takes_any.add((call.group, receiver))
            if (call.group, receiver) in self._takes_any or call.peer in (None, rank):
                return
            sequence, members = (
                (sequence, sender, receiver, call.tag, call.is_on_pair),
                frozenset({rank, call.peer or 0}),
            )
        progress.counts[sequence] += 1
        key = (sequence, progress.counts[sequence])
        meeting = self._open.setdefault(key, _Meeting(members))
        meeting.calls[rank] = call
        if call.is_point_to_point and call.is_main and is_nccl(call.library):
            self._circle = self._circle or self._order.add(rank, meeting.calls)
        if not call.is_main:
            meeting.arrived.add(rank)
        elif rank in members and len(members) > 1:
            progress.steps.append(_Step(meeting, call.blocks))
        # Those who are no members of a new group should still be told of it, and may be later.
        expected = range(len(self._ranks)) if call.operation == "new_group" else members
        if len(meeting.calls) == len(expected):
            del self._open[key]
        self._check_fit(meeting, rank, is_complete=key not in self._open)

    def _withdraw(self, rank: int, call: Call) -> None:
        """A call that waited a while before it was refused, as the first one does for its communicator."""
        progress = self._ranks[rank]
        for key, meeting in list(self._open.items()):
            if meeting.calls == {rank: call} and not call.is_point_to_point:
                del self._open[key]
                progress.counts[key[0]] -= 1
                progress.steps = collections.deque(step for step in progress.steps if step.meeting is not meeting)
                progress.queued = [each for each in progress.queued if each is not meeting]

    def _check_fit(self, meeting: _Meeting, newcomer: int, *, is_complete: bool) -> None:
        """Against the first, and in the end all together: with many ranks, all against all each time is too slow."""
        if any(each is meeting for each, _ in self._mismatched):
            return
        calls, first = meeting.calls, next(iter(meeting.calls))
        is_suspect = is_complete or difference({first: calls[first], newcomer: calls[newcomer]})
        if is_suspect and (problem := difference(calls)):
            self._mismatched.append((meeting, problem))

    def _unmet(self) -> list[_Meeting]:
        return [each for each in self._open.values() if each.members - each.calls.keys() and not self._is_loose(each)]

    def _is_loose(self, meeting: _Meeting) -> bool:
        """A message to a rank that takes any, a new group that only others have heard of, or a call that gives up."""
        rank, call = next(iter(meeting.calls.items()))
        receiver = call.peer if call.operation == "send" else rank
        is_taken = call.is_point_to_point and (call.group, receiver) in self._takes_any
        return is_taken or call.gives_up or len(meeting.members) == 1 or meeting.members.isdisjoint(meeting.calls)

    def _advance(self, rank: int) -> bool:
        """Plays the rank's calls as far as those of the others allow. True if that has changed anything."""
        progress, has_moved = self._ranks[rank], False
        while progress.steps:
            meeting, blocks = progress.steps[0]
            if meeting is not None and rank not in meeting.arrived:
                meeting.arrived.add(rank)
                has_moved = True
            if self._awaited(rank):
                break
            progress.steps.popleft()
            # gloo's work does not run on the device, so waiting for the device does not wait for it.
            if meeting is not None and not blocks and meeting.calls[rank].library not in ("gloo", ""):
                progress.queued.append(meeting)
        progress.queued = self._unfinished(progress.queued)
        return has_moved

    def _unfinished(self, meetings: Iterable[_Meeting]) -> list[_Meeting]:
        return [each for each in meetings if each.members - each.arrived and not self._is_loose(each)]

    def _awaited(self, rank: int) -> list[_Meeting]:
        progress = self._ranks[rank]
        if not progress.steps or not progress.steps[0].blocks:
            return []
        meeting = progress.steps[0].meeting
        return self._unfinished(progress.queued if meeting is None else [meeting])

    def _waits(self, rank: int) -> list[_Meeting]:
        return self._awaited(rank) or (self._unmet_of(rank) if self._ranks[rank].is_asleep else [])

    def _unmet_of(self, rank: int) -> list[_Meeting]:
        return [meeting for meeting in self._unmet() if rank in meeting.calls and rank in meeting.members]

    def _missing(self, rank: int) -> set[int]:
        return {other for meeting in self._waits(rank) for other in meeting.members - meeting.arrived}

    def _deadlocked(self) -> list[int]:
        """The ranks that wait for one that waits in turn, and so on for ever."""
        judged = [rank for rank, each in enumerate(self._ranks) if not (each.has_failed or each.has_threads)]
        stuck = set(filter(self._missing, judged))

        def is_stuck(rank: int) -> bool:
            """Of its asynchronous calls, a rank may be waiting for any one."""
            hopeless = [not stuck.isdisjoint(each.members - each.arrived) for each in self._waits(rank)]
            return any(hopeless) if self._awaited(rank) else all(hopeless)

        while free := {rank for rank in stuck if not is_stuck(rank)}:
            stuck -= free
        return sorted(stuck)


def _place(call: Call) -> str:
    return f"{call.path}:{call.line}"
