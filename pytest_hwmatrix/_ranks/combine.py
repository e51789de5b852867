"""One verdict from the results of all ranks, led by the rank at fault. A pure function."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._model.words import name_ranks, one_line
from pytest_hwmatrix._ranks.results import PHASES, Disagreement, Phase, RankResult, When, main_thread

_OUR_FRAMES = ("/_pytest/", "/pluggy/", "/pytest_hwmatrix/", "/unittest/", "<string>")
# In a traceback: each frame's place, and after the last the exception's class.
_PLACE = re.compile(r"(?m)^\S+\.py:\d+:.*")


class Combined(NamedTuple):
    phases: dict[When, Phase]
    #: The test's setup or body crashed or hung, or would have, which an xfail mark may have expected.
    crashed: bool = False


class _Problem(NamedTuple):
    rank: RankResult
    kind: Literal["failed", "xfailed", "skipped", "died", "stuck", "waiting"]
    phase: Phase

    @property
    def is_hang(self) -> bool:
        return self.kind in ("stuck", "waiting")

    @property
    def has_raised(self) -> bool:
        return self.kind in ("failed", "xfailed")


def combine(
    ranks: Sequence[RankResult], test_path: str, timeout: float | None = None, disagreement: Disagreement | None = None
) -> Combined:
    """`timeout` is the limit that ran out, if one did."""
    phases = {when: _passed(when, ranks) for when in PHASES}
    if (doubt := _lack_of_evidence(ranks)) is not None:
        _replace(phases, Phase(when="setup", outcome="failed", message=doubt, text=doubt))
        return Combined(phases)
    problems = _by_blame([problem for rank in ranks for problem in _problems(rank, test_path, timeout)])
    if disagreement is not None:
        _replace(phases, _account_of_disagreement(disagreement, problems, ranks))
        return Combined(phases, crashed=disagreement.when != "teardown")
    in_body = [problem for problem in problems if problem.phase.when != "teardown"]
    skips = [problem for problem in in_body if problem.kind == "skipped"]
    crashed = False
    limits = [problem for problem in skips if Details(problem.phase.details).limits]
    if limits and not any(_is_cause(problem) for problem in problems if problem not in skips):
        # The others only waited for that rank, or never needed what it lacks.
        problems = []
        _replace(phases, limits[0].phase)
    elif len(skips) == len(ranks):
        problems = [problem for problem in problems if problem not in skips]
        _replace(phases, min(skips, key=lambda problem: problem.rank.rank).phase)
    elif in_body:
        # An error in one rank's teardown is reported as that, also beside another rank's expected failure.
        problems.sort(key=lambda each: not (each in in_body and _is_cause(each)))
        cleanup = [each for each in problems[1:] if each.phase.when == "teardown" and _is_cause(each)]
        lead, told = problems[0], [problem for problem in problems if problem not in cleanup]
        when: When = "setup" if lead.phase.when == "setup" else "call"
        _replace(phases, dataclasses.replace(_account_of(told, ranks), when=when))
        has_no_result = lead.kind == "died" or lead.is_hang
        crashed = has_no_result and lead.phase.when != "teardown" and all(rank.started for rank in ranks)
        problems = cleanup
    if problems:
        _replace(phases, _account_of(problems, ranks))
    return Combined(phases, crashed)


def _lack_of_evidence(ranks: Sequence[RankResult]) -> str | None:
    """A pass needs every phase of every rank. Ranks that did not finish are problems of their own."""
    doubts = [f"{_name([rank], ranks)} {rank.misreported}" for rank in ranks if rank.finished and rank.misreported]
    if ranks and not doubts:
        return None
    return (
        f"{'; '.join(doubts) or 'no rank ran the test'}, so the result is unknown. "
        "Look for a plugin or a conftest hook that runs tests in its own way, and turn it off for this test."
    )


def _passed(when: When, ranks: Sequence[RankResult]) -> Phase:
    reported = [(rank, phase) for rank in ranks for phase in rank.phases if phase.when == when]
    unexpected = [phase for _, phase in reported if phase.outcome in ("xpassed", "strict-xpassed")]
    cut_short = [rank for rank in ranks if not rank.finished and rank.current_phase == when]
    sections = [(rank, *section) for rank, phase in reported for section in phase.sections]
    sections += [(rank, "log", "\n".join(rank.log)) for rank in cut_short if rank.log]
    seconds = [*(rank.unreported_seconds for rank in cut_short), *(phase.duration for _, phase in reported)]
    return dataclasses.replace(
        unexpected[0] if unexpected else Phase(when=when),
        duration=max(seconds, default=0.0),
        sections=[(f"{title}{_tag(rank, ranks)}", text) for rank, title, text in sections],
        properties=_unique([pair for _, phase in reported for pair in phase.properties]),
        details={
            key: _most([phase.details[key] for _, phase in reported if key in phase.details])
            for key in {key for _, phase in reported for key in phase.details}
        },
    )


def _most(values: list[Any]) -> Any:
    return list(dict.fromkeys(itertools.chain(*values))) if isinstance(values[0], list) else max(values)


def _tag(rank: RankResult, ranks: Sequence[RankResult]) -> str:
    return f" [rank {rank.rank}]" if len(ranks) > 1 else ""


def _unique(pairs: list[tuple[str, object]]) -> list[tuple[str, object]]:
    return [pair for position, pair in enumerate(pairs) if pair not in pairs[:position]]


def _replace(phases: dict[When, Phase], outcome: Phase) -> None:
    kept = phases[outcome.when]
    phases[outcome.when] = dataclasses.replace(
        outcome, duration=kept.duration, sections=kept.sections, properties=kept.properties, details=kept.details
    )


def _problems(rank: RankResult, test_path: str, timeout: float | None) -> list[_Problem]:
    found = [_Problem(rank, phase.outcome, phase) for phase in rank.non_passes]  # type: ignore[arg-type]
    if rank.finished:
        return found
    when = rank.current_phase
    where = f"in {when}" if rank.started else "before the test began"
    kind: Literal["died", "stuck", "waiting"] = "waiting" if rank.is_waiting else "stuck"
    state = "waiting in a collective" if kind == "waiting" else "still running"
    if rank.death is not None:
        kind, message = "died", f"{rank.death} {where}, without a result"
    elif timeout is not None:
        message = f"timed out after {timeout:g} s, {state} {where}"
    else:
        message = f"was stopped, {state} {where}"
    frames = [frame for frame in main_thread(rank.stacks) if not any(ours in frame[0] for ours in _OUR_FRAMES)]
    path, line, _ = next((frame for frame in frames if frame[0] == test_path), frames[0] if frames else ("", 0, ""))
    stack = [f'  File "{path}", line {line}, in {function}' for path, line, function in reversed(frames)]
    wait = [rank.wait] if rank.wait and kind != "died" else []
    text = "\n".join([*wait, "Stack (most recent call last):", *stack] if stack else wait)
    phase = Phase(when=when, outcome="failed", message=message, text=text, path=path, line=line, at=rank.died_at)
    phase.crashed = rank.death is not None or timeout is not None
    return [*found, _Problem(rank, kind, phase)]


def _is_cause(problem: _Problem) -> bool:
    return not problem.is_hang and not problem.phase.lost_peer


def _by_blame(problems: list[_Problem]) -> list[_Problem]:
    def blame(problem: _Problem) -> tuple[int, float]:
        if _is_cause(problem):
            # An expected failure on one rank excuses no other failure.
            return int(problem.kind == "xfailed"), problem.phase.at
        return {"stuck": 2, "waiting": 4}.get(problem.kind, 3), problem.phase.at

    return sorted(problems, key=blame)


def _account_of_disagreement(found: Disagreement, problems: list[_Problem], ranks: Sequence[RankResult]) -> Phase:
    """Whatever else happened to the ranks gets a line: it most likely follows from this."""
    others = [
        f"{_heading(alike, ranks)}: {one_line(alike[0].phase.message)}"
        for alike in _grouped([problem for problem in problems if _is_cause(problem)])
    ]
    text = "\n\n".join([found.text, "\n".join(["Afterwards:", *others])] if others else [found.text])
    return Phase(when=found.when, outcome="failed", message=found.message, text=text, path=found.path, line=found.line)


def _account_of(problems: list[_Problem], ranks: Sequence[RankResult]) -> Phase:
    """The first problem, with an account of every rank."""
    lead = problems[0]
    if lead.kind == "xfailed" or (lead.kind == "failed" and len(ranks) == 1):
        return lead.phase
    groups = _grouped(problems)
    paragraphs = [_paragraph(alike, lead, ranks) for alike in groups]
    silent = [str(rank.rank) for rank in ranks if all(problem.rank is not rank for problem in problems)]
    if silent:
        paragraphs.append(f"Finished without a failure: rank {', '.join(silent)}.")
    # Where several ranks hang, and none is ahead of the others, none is to blame more.
    peers = problems if lead.is_hang else groups[0]
    who = _name([each.rank for each in peers if each.phase.message == lead.phase.message], ranks)
    if lead.is_hang:
        paragraphs.append("If the test only needs longer, raise `timeout` in its marker.")
    message = f"{who}{':' if lead.kind == 'failed' else ''} {_what_happened(lead)}"
    return dataclasses.replace(lead.phase, outcome="failed", message=message, text="\n\n".join(paragraphs))


def _grouped(problems: list[_Problem]) -> list[list[_Problem]]:
    """Ranks that raised the same kind of exception by the same lines share one traceback."""
    groups: dict[object, list[_Problem]] = {}
    for problem in problems:
        phase = problem.phase
        way = (phase.when, phase.path, phase.line, tuple(_PLACE.findall(phase.text)), _is_cause(problem))
        groups.setdefault(way if problem.kind == "failed" and phase.path else id(problem), []).append(problem)
    return list(groups.values())


def _name(some: Sequence[RankResult], ranks: Sequence[RankResult]) -> str:
    return name_ranks(rank.rank for rank in some) if len(ranks) > 1 else "the test's process"


def _what_happened(problem: _Problem) -> str:
    if problem.kind == "skipped":
        return f"skipped ({problem.phase.message}), but a test must skip on all of its ranks or on none"
    return problem.phase.message


def _heading(alike: list[_Problem], ranks: Sequence[RankResult]) -> str:
    phase, some = alike[0].phase, sorted((problem.rank for problem in alike), key=lambda rank: rank.rank)
    place = f" at {phase.path}:{phase.line}" if phase.path else ""
    return f"{_name(some, ranks)} ({', '.join(dict.fromkeys(rank.device for rank in some))}){place}"


def _paragraph(alike: list[_Problem], lead: _Problem, ranks: Sequence[RankResult]) -> str:
    problem, phase = alike[0], alike[0].phase
    happened = f"failed in {phase.when}" if problem.has_raised else _what_happened(problem)
    follows = problem.rank is not lead.rank and not _is_cause(problem) and lead.kind not in (problem.kind, "waiting")
    blocked_by_lead = follows and (problem.kind != "stuck" or _is_cause(lead))
    note = f" [a consequence of rank {lead.rank.rank}]" if blocked_by_lead else ""
    # The traceback of a lost connection is long, and says nothing about the fault.
    body = phase.message if note and problem.has_raised else phase.text
    if any(each.phase.message != phase.message for each in alike) and not note:
        body += f"\n\nThat is rank {problem.rank.rank}'s. The others say:"
        body += "".join(f"\nrank {each.rank.rank}: {each.phase.message}" for each in alike[1:])
    return f"{_heading(alike, ranks)}: {happened}{note}\n\n{body}".rstrip()
