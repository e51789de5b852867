"""The report of a disagreement: a table of the ranks' calls, and the rule that they break."""

import linecache
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_hwmatrix._model.words import listed, name_ranks, printable
from pytest_hwmatrix._ranks.calls import Call
from pytest_hwmatrix._ranks.results import PHASES, Disagreement

_RULE = "The members of a group must make the same calls on it, in the same order, and a send needs its recv."
_RULE_FOR_GROUPS = "Every rank must call new_group for every group, in the same order, even where it is no member."
WAY_OUT = "If this is meant, pass check_collectives=False to hw_distributed."


class _Row(NamedTuple):
    """What the table says about one rank's call."""

    call: str
    group: str = ""
    place: str = ""
    source: str = ""


def side_by_side(
    problem: str,
    calls: Mapping[int, Call],
    absent: Mapping[int, Call | None],
    devices: Sequence[str],
    rule: str | None = None,
) -> Disagreement:
    """Report a problem with these calls. `absent` has the ranks that made no such call, each with its last one."""
    lead = calls[min(calls)]
    if rule is None:
        rule = _RULE_FOR_GROUPS if lead.operation == "new_group" else _RULE
    paragraphs = [problem, _table(calls, absent, devices)]
    paragraphs += dict.fromkeys(_called_from(call, call.script) for call in calls.values() if call.script)
    for rank, call in calls.items():
        if call.handling:
            paragraphs.append(f"Rank {rank} made its call while handling {call.handling}")
    paragraphs.append(f"{rule}\n{WAY_OUT}")
    path, line = lead.script or (lead.path, lead.line)
    when = min((call.when for call in calls.values()), key=PHASES.index)
    return Disagreement(problem, "\n\n".join(paragraphs), path, line, when)


def _table(calls: Mapping[int, Call], absent: Mapping[int, Call | None], devices: Sequence[str]) -> str:
    """Return the table, in which ranks that did the same share a row."""
    from tabulate import tabulate  # only a failure pays for this import

    ranks_by_row: dict[_Row, list[int]] = {}
    for rank, call in sorted({**calls, **absent}.items()):
        if call is None:
            row = _Row("no call")
        else:
            text = f"nothing after {call}" if rank in absent else str(call)
            row = _Row(text, _group(call, len(devices)), call.place, _source(call))
        ranks_by_row.setdefault(row, []).append(rank)
    rows = []
    for row, ranks in ranks_by_row.items():
        their_devices = ", ".join(dict.fromkeys(devices[rank] for rank in ranks))
        rows.append([f"{name_ranks(ranks)} ({their_devices})", *map(printable, row)])
    return tabulate(rows, ["", "call", "group", "from", ""], "plain", disable_numparse=True)


def _called_from(call: Call, script: tuple[str, int]) -> str:
    path, line = script
    in_script = call._replace(path=path, line=line)
    return printable(f"Called from {in_script.place}  {_source(in_script)}")


def _group(call: Call, world_size: int) -> str:
    if call.operation == "new_group":
        return ""
    if call.group == "0" and len(call.members) == world_size:
        return "default"
    return f"{call.group[:8]}: {listed(call.members)}"


def _source(call: Call) -> str:
    return linecache.getline(call.path, call.line).strip()
