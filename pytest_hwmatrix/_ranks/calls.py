"""One rank's call of a collective, whether the calls that meet it fit, and the report if they don't."""

import itertools
import linecache
import math
import operator
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from pytest_hwmatrix._model.words import listed, name_ranks, printable
from pytest_hwmatrix._ranks.results import PHASES, Disagreement, When

_RULE = "The members of a group must make the same calls on it, in the same order, and a send needs its recv."
_RULE_FOR_GROUPS = "Every rank must call new_group for every group, in the same order, even where it is no member."
WAY_OUT = "If this is meant, pass check_collectives=False to hw_distributed."


class Call(NamedTuple):
    operation: str
    #: torch's name for the group, and its ranks. All ranks here are those of the default group.
    group: str
    members: Sequence[int]
    library: str = ""
    dtype: str | None = None
    shapes: Sequence[Sequence[int]] = ()
    root: int | None = None
    reduction: str | None = None
    #: Of a send or a receive. A receive without one takes from anybody.
    peer: int | None = None
    tag: int = 0
    #: Of one through NCCL: it runs together with its neighbours, or on a communicator of its two ranks alone.
    is_batched: bool = False
    is_on_pair: bool = False
    #: It has a short timeout of its own, so a test may mean it to go unmet.
    gives_up: bool = False
    #: Of an all-to-all: the number of elements for each member.
    sends: Sequence[int] = ()
    receives: Sequence[int] = ()
    #: Nothing that this rank issues later can finish before it.
    blocks: bool = False
    #: Another thread's calls neither wait for the main one's, nor hold them up.
    is_main: bool = True
    #: The function of `torch.distributed` that was called, and from where.
    via: str = ""
    path: str = ""
    line: int = 0
    #: In a test's child: the path and line of the launched script, if it made the call through other code.
    script: tuple[str, int] | None = None
    #: The exception that was on its way.
    handling: str | None = None
    number: int = 0
    when: When = "call"
    #: Its rank had failed or skipped by then, which explains any mismatch.
    is_excused: bool = False

    @property
    def is_point_to_point(self) -> bool:
        return self.operation in ("send", "recv")

    @property
    def place(self) -> str:
        return f"{self.path.removeprefix(os.getcwd() + os.sep)}:{self.line}"

    def __str__(self) -> str:
        if self.operation == "new_group":
            return f"new_group({list(self.members)})"
        arguments = [
            self.dtype and f"{self.dtype}{_shapes(self)}",
            self.sends and f"sends {list(self.sends)}, receives {list(self.receives)}",
            self.reduction,
            self.root is not None and f"root {self.root}",
            self.peer is not None and f"{'to' if self.operation == 'send' else 'from'} rank {self.peer}",
            self.tag and f"tag {self.tag}",
        ]
        text = f"{self.operation}({', '.join(each for each in arguments if isinstance(each, str))})"
        return f"{text} in {self.via}" if "object" in self.via else text


def difference(calls: Mapping[int, Call]) -> str | None:
    """What is wrong with these calls, by rank, which are to run as one. Not all members need be there yet."""
    first = next(iter(calls.values()))
    name = "a send and its recv" if first.is_point_to_point else first.operation
    if first.operation == "new_group":
        return _difference_in_members(calls)
    if not first.is_point_to_point and _differ(calls, lambda call: call.operation):
        return f"the ranks call different collectives: {_by_rank(calls, lambda call: call.operation)}"
    for field in ("dtype", "root", "reduction"):
        value_of = operator.attrgetter(field)
        # An older torch does not tell every call's reduction.
        if _differ(calls, value_of) and (field != "reduction" or all(map(value_of, calls.values()))):
            return f"the ranks disagree on the {field} of {name}: {_by_rank(calls, value_of)}"
    if not _shapes_fit([call.shapes for call in calls.values()]):
        return f"the ranks disagree on the shape of {name}: {_by_rank(calls, _shapes)}"
    return _difference_in_splits(calls) if first.sends else None


def _difference_in_members(calls: Mapping[int, Call]) -> str | None:
    # A group of one never meets anybody under its name.
    if all(len(call.members) <= 1 for call in calls.values()) or not _differ(calls, lambda call: tuple(call.members)):
        return None
    return f"the ranks' new_group calls differ: {_by_rank(calls, lambda call: list(call.members))}"


def _difference_in_splits(calls: Mapping[int, Call]) -> str | None:
    for (sender, sent), (receiver, received) in itertools.product(sorted(calls.items()), repeat=2):
        offered = dict(zip(sent.members, sent.sends, strict=False)).get(receiver)
        expected = dict(zip(received.members, received.receives, strict=False)).get(sender)
        if offered != expected:
            return (
                f"the ranks disagree on the splits of all_to_all: rank {sender} sends {offered} elements "
                f"to rank {receiver}, which expects {expected}"
            )
    return None


def _differ(calls: Mapping[int, Call], key: Callable[[Call], Hashable]) -> bool:
    return len(set(map(key, calls.values()))) > 1


def _shapes_fit(lists: Sequence[Sequence[Sequence[int]]]) -> bool:
    """One shape may merge neighbouring dimensions of another. [2, 3] against [3, 2] gives rubbish."""
    if len(set(map(len, lists))) > 1:
        return False
    for shapes in zip(*lists, strict=True):
        counts = set(map(math.prod, shapes))
        # A shape cuts its elements into runs of these lengths, and merging only takes cuts away.
        cuts = sorted(({1, *itertools.accumulate(shape, operator.mul)} for shape in shapes), key=len)
        if len(counts) > 1 or (counts != {0} and not all(few <= more for few, more in itertools.pairwise(cuts))):
            return False
    return True


def _shapes(call: Call) -> str:
    return "+".join(str(list(shape)) for shape in call.shapes)


def _by_rank(calls: Mapping[int, Call], describe: Callable[[Call], object]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, call in sorted(calls.items()):
        ranks.setdefault(str(describe(call)), []).append(rank)
    return listed(f"{value} on {name_ranks(each)}" for value, each in ranks.items())


def side_by_side(
    problem: str,
    calls: Mapping[int, Call],
    absent: Mapping[int, Call | None],
    devices: Sequence[str],
    rule: str | None = None,
) -> Disagreement:
    """`absent` has the ranks that made no such call, with the last one that they did make."""
    from tabulate import tabulate

    alike: dict[tuple[str, ...], list[int]] = {}
    for rank, call in sorted({**calls, **absent}.items()):
        cells = ("no call", "", "", "") if call is None else (str(call), _group(call, len(devices)), *_source(call))
        if call is not None and rank in absent:
            cells = (f"nothing after {cells[0]}", *cells[1:])
        alike.setdefault(cells, []).append(rank)
    rows = [
        [f"{name_ranks(ranks)} ({', '.join(dict.fromkeys(devices[rank] for rank in ranks))})", *map(printable, cells)]
        for cells, ranks in alike.items()
    ]
    lead = calls[min(calls)]
    paragraphs = [
        problem,
        tabulate(rows, ["", "call", "group", "from", ""], "plain", disable_numparse=True),
        *dict.fromkeys(_in_script(call) for call in calls.values() if call.script),
        *(f"Rank {rank} made its call while handling {call.handling}" for rank, call in calls.items() if call.handling),
        f"{rule or (_RULE_FOR_GROUPS if lead.operation == 'new_group' else _RULE)}\n{WAY_OUT}",
    ]
    when = min((call.when for call in calls.values()), key=PHASES.index)
    return Disagreement(problem, "\n\n".join(paragraphs), *(lead.script or (lead.path, lead.line)), when)


def _in_script(call: Call) -> str:
    path, line = call.script or (call.path, call.line)
    return printable("Called from {}  {}".format(*_source(call._replace(path=path, line=line))))


def _group(call: Call, world_size: int) -> str:
    if call.operation == "new_group":
        return ""
    if call.group == "0" and len(call.members) == world_size:
        return "default"
    return f"{call.group[:8]}: {listed(call.members)}"


def _source(call: Call) -> tuple[str, str]:
    return call.place, linecache.getline(call.path, call.line).strip()
