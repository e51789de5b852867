"""One verdict from the results of all ranks, led by the rank at fault. A pure function."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pytest_hwmatrix._model.words import LACKS_IT
from pytest_hwmatrix._process.blame import is_waiting_for_peers, main_thread, tells_of_lost_peer
from pytest_hwmatrix._ranks.results import PHASES, Phase, RankResult, When

_OUR_FRAMES = ("/_pytest/", "/pluggy/", "/pytest_hwmatrix/", "/unittest/", "<string>")


class Combined(NamedTuple):
    phases: dict[When, Phase]
    #: The test's body crashed or hung, which an xfail mark may have expected.
    crashed: bool = False


class _Problem(NamedTuple):
    rank: RankResult
    kind: Literal["failed", "xfailed", "skipped", "died", "stuck", "waiting"]
    phase: Phase


def combine(ranks: Sequence[RankResult], test_path: str, timeout: float | None = None) -> Combined:
    """`timeout` is the limit that ran out, if one did."""
    phases = {when: _passed(when, ranks) for when in PHASES}
    if (doubt := _lack_of_evidence(ranks)) is not None:
        _replace(phases, Phase(when="setup", outcome="failed", message=doubt, text=doubt))
        return Combined(phases)
    problems = _by_blame([problem for rank in ranks for problem in _problems(rank, test_path, timeout)])
    in_body = [problem for problem in problems if problem.phase.when != "teardown"]
    skips = [problem for problem in in_body if problem.kind == "skipped"]
    crashed = False
    limits = [problem for problem in skips if problem.phase.message.endswith(LACKS_IT)]
    if limits and not any(_is_cause(problem) for problem in problems if problem not in skips):
        # The others only waited for that rank, or never needed what it lacks.
        problems = []
        _replace(phases, limits[0].phase)
    elif len(skips) == len(ranks):
        problems = [problem for problem in problems if problem not in skips]
        _replace(phases, min(skips, key=lambda problem: problem.rank.rank).phase)
    elif in_body:
        cleanup = [each for each in problems[1:] if each.phase.when == "teardown" and _is_cause(each)]
        lead, told = problems[0], [problem for problem in problems if problem not in cleanup]
        when: When = "setup" if lead.phase.when == "setup" else "call"
        _replace(phases, dataclasses.replace(_account_of(told, ranks), when=when))
        crashed = lead.kind in ("died", "stuck", "waiting") and lead.phase.when == "call"
        problems = cleanup
    if problems:
        _replace(phases, _account_of(problems, ranks))
    return Combined(phases, crashed)


def _lack_of_evidence(ranks: Sequence[RankResult]) -> str | None:
    """A pass needs every phase of every rank. Ranks that did not finish are problems of their own."""
    doubts = [f"{_name(rank, ranks)} {rank.misreported}" for rank in ranks if rank.finished and rank.misreported]
    if ranks and not doubts:
        return None
    return (
        f"{'; '.join(doubts) or 'no rank ran the test'}, so the result is unknown. "
        "Look for a plugin or a conftest hook that runs tests in its own way, and turn it off for this test."
    )


def _passed(when: When, ranks: Sequence[RankResult]) -> Phase:
    reported = [(rank, phase) for rank in ranks for phase in rank.phases if phase.when == when]
    unexpected = [phase for _, phase in reported if phase.outcome in ("xpassed", "strict-xpassed")]
    cut_short = [rank.unreported_seconds for rank in ranks if not rank.finished and rank.current_phase == when]
    return dataclasses.replace(
        unexpected[0] if unexpected else Phase(when=when),
        duration=max([*cut_short, *(phase.duration for _, phase in reported)], default=0.0),
        sections=[(f"{title}{_tag(rank, ranks)}", text) for rank, phase in reported for title, text in phase.sections],
        properties=_unique([pair for _, phase in reported for pair in phase.properties]),
        details={
            key: max(phase.details[key] for _, phase in reported if key in phase.details)
            for key in {key for _, phase in reported for key in phase.details}
        },
    )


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
    kind: Literal["died", "stuck", "waiting"] = "waiting" if is_waiting_for_peers(rank.stacks) else "stuck"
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
    text = "\n".join(["Stack (most recent call last):", *stack] if stack else [])
    phase = Phase(when=when, outcome="failed", message=message, text=text, path=path, line=line, at=rank.died_at)
    return [*found, _Problem(rank, kind, phase)]


def _is_cause(problem: _Problem) -> bool:
    return problem.kind not in ("stuck", "waiting") and not tells_of_lost_peer(problem.phase.message)


def _by_blame(problems: list[_Problem]) -> list[_Problem]:
    def blame(problem: _Problem) -> tuple[int, float]:
        if _is_cause(problem):
            # An expected failure on one rank excuses no other failure.
            return int(problem.kind == "xfailed"), problem.phase.at
        return {"stuck": 2, "waiting": 4}.get(problem.kind, 3), problem.phase.at

    return sorted(problems, key=blame)


def _account_of(problems: list[_Problem], ranks: Sequence[RankResult]) -> Phase:
    """The first problem, with an account of every rank."""
    lead = problems[0]
    if lead.kind == "xfailed":
        return lead.phase
    if len(ranks) == 1 and lead.kind == "failed":
        return lead.phase
    paragraphs = [_paragraph(problem, lead, ranks) for problem in problems]
    silent = [str(rank.rank) for rank in ranks if all(problem.rank is not rank for problem in problems)]
    if silent:
        paragraphs.append(f"Finished without a failure: rank {', '.join(silent)}.")
    if lead.kind in ("stuck", "waiting"):
        paragraphs.append("If the test only needs longer, raise `timeout` in its marker.")
    message = f"{_name(lead.rank, ranks)}{':' if lead.kind == 'failed' else ''} {_what_happened(lead)}"
    return dataclasses.replace(lead.phase, outcome="failed", message=message, text="\n\n".join(paragraphs))


def _name(rank: RankResult, ranks: Sequence[RankResult]) -> str:
    return f"rank {rank.rank}" if len(ranks) > 1 else "the test's process"


def _what_happened(problem: _Problem) -> str:
    if problem.kind == "skipped":
        return f"skipped ({problem.phase.message}), but a test must skip on all of its ranks or on none"
    return problem.phase.message


def _paragraph(problem: _Problem, lead: _Problem, ranks: Sequence[RankResult]) -> str:
    phase = problem.phase
    happened = f"failed in {phase.when}" if problem.kind in ("failed", "xfailed") else _what_happened(problem)
    place = f" at {phase.path}:{phase.line}" if phase.path else ""
    follows = problem.rank is not lead.rank and not _is_cause(problem) and lead.kind not in (problem.kind, "waiting")
    blocked_by_lead = follows and (problem.kind != "stuck" or _is_cause(lead))
    note = f" [a consequence of rank {lead.rank.rank}]" if blocked_by_lead else ""
    heading = f"{_name(problem.rank, ranks)} ({problem.rank.device}){place}: {happened}{note}"
    # The traceback of a lost connection is long, and says nothing about the fault.
    body = phase.message if note and problem.kind in ("failed", "xfailed") else phase.text
    return f"{heading}\n\n{body}".rstrip()
