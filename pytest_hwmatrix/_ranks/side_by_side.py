"""The report of ranks that disagree: each one's call, beside the line that made it."""

import linecache
import os
from collections.abc import Mapping, Sequence

from pytest_hwmatrix._model.words import listed, name_ranks, printable
from pytest_hwmatrix._ranks.calls import Call
from pytest_hwmatrix._ranks.results import PHASES, Disagreement

_RULE = "The members of a group must make the same calls on it, in the same order, and a send needs its recv."
_RULE_FOR_GROUPS = "Every rank must call new_group for every group, in the same order, even where it is no member."
_WAY_OUT = "If this is meant, pass check_collectives=False to hw_distributed."


def side_by_side(
    problem: str, calls: Mapping[int, Call], absent: Mapping[int, Call | None], devices: Sequence[str]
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
        *(f"Rank {rank} made its call while handling {call.handling}" for rank, call in calls.items() if call.handling),
        f"{_RULE_FOR_GROUPS if lead.operation == 'new_group' else _RULE}\n{_WAY_OUT}",
    ]
    when = min((call.when for call in calls.values()), key=PHASES.index)
    return Disagreement(problem, "\n\n".join(paragraphs), lead.path, lead.line, when)


def _group(call: Call, world_size: int) -> str:
    if call.operation == "new_group":
        return ""
    if call.group == "0" and len(call.members) == world_size:
        return "default"
    return f"{call.group[:8]}: {listed(call.members)}"


def _source(call: Call) -> tuple[str, str]:
    place = call.path.removeprefix(os.getcwd() + os.sep)
    return f"{place}:{call.line}", linecache.getline(call.path, call.line).strip()
