"""Makes one result of the results of all ranks, led by the rank at fault. It is a pure function."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._ranks.problems import Problem, account_of, account_of_disagreement, name_of, problems_by_blame
from pytest_hwmatrix._ranks.results import PHASES, Disagreement, Phase, RankResult, When


class Combined(NamedTuple):
    """A test's one result."""

    phases: dict[When, Phase]
    #: The test's setup or body crashed or hung, or would have, which an xfail mark may have expected.
    crashed: bool = False


def combine(
    ranks: Sequence[RankResult], test_path: str, timeout: float | None = None, disagreement: Disagreement | None = None
) -> Combined:
    """Return the test's result. `timeout` is the one that ran out, if one did."""
    phases = {when: _as_passed(when, ranks) for when in PHASES}
    doubt = _lack_of_evidence(ranks)
    if doubt is not None:
        _set_outcome(phases, Phase(when="setup", outcome="failed", message=doubt, text=doubt))
        return Combined(phases)
    problems = problems_by_blame(ranks, test_path, timeout)
    if disagreement is not None:
        _set_outcome(phases, account_of_disagreement(disagreement, problems, ranks))
        return Combined(phases, crashed=disagreement.when != "teardown")
    body = _judge_body(problems, ranks)
    if body.outcome is not None:
        _set_outcome(phases, body.outcome)
    if body.left_for_teardown:
        _set_outcome(phases, account_of(body.left_for_teardown, ranks))
    return Combined(phases, body.crashed)


class _Body(NamedTuple):
    """The outcome of a test's setup and call."""

    #: None if both have passed on every rank.
    outcome: Phase | None
    left_for_teardown: list[Problem]
    crashed: bool = False


def _judge_body(problems: list[Problem], ranks: Sequence[RankResult]) -> _Body:
    """Judge the setup and the call, given all problems in the order of blame."""
    in_body = [problem for problem in problems if not problem.is_in_teardown]
    if not in_body:
        return _Body(None, problems)
    skips = [problem for problem in in_body if problem.kind == "skipped"]
    others = [problem for problem in problems if problem not in skips]
    limits = [problem for problem in skips if Details(problem.phase.details).limits]
    if limits and not any(problem.is_cause for problem in others):
        # The others only waited for that rank, or never needed what it lacks.
        return _Body(limits[0].phase, [])
    if len(skips) == len(ranks):
        first_skip = min(skips, key=lambda problem: problem.rank.rank)
        return _Body(first_skip.phase, others)
    lead = next((problem for problem in in_body if problem.is_cause), problems[0])
    # An error in one rank's teardown is reported as that, also beside another rank's expected failure.
    in_teardown = [each for each in problems if each is not lead and each.is_in_teardown and each.is_cause]
    told = [problem for problem in problems if problem not in in_teardown]
    told.sort(key=lambda problem: problem.is_in_teardown or not problem.is_cause)
    when: When = "setup" if lead.phase.when == "setup" else "call"
    has_no_result = lead.kind == "died" or lead.is_hang
    crashed = has_no_result and not lead.is_in_teardown and all(rank.started for rank in ranks)
    return _Body(dataclasses.replace(account_of(told, ranks), when=when), in_teardown, crashed)


def _lack_of_evidence(ranks: Sequence[RankResult]) -> str | None:
    """Say why the result is unknown, if it is. A pass needs every phase of every rank.

    Ranks that did not finish are problems of their own.
    """
    doubts = [f"{name_of([rank], ranks)} {rank.misreported}" for rank in ranks if rank.finished and rank.misreported]
    if ranks and not doubts:
        return None
    return (
        f"{'; '.join(doubts) or 'no rank ran the test'}, so the result is unknown. "
        "Look for a plugin or a conftest hook that runs tests in its own way, and turn it off for this test."
    )


def _as_passed(when: When, ranks: Sequence[RankResult]) -> Phase:
    """Return a phase as it is if nothing has gone wrong, with the time, the output and the details of all ranks."""
    reported = []
    sections = []
    for rank in ranks:
        for phase in rank.phases:
            if phase.when == when:
                reported.append(phase)
                sections += [(_titled(title, rank, ranks), text) for title, text in phase.sections]
    durations = [phase.duration for phase in reported]
    for rank in ranks:
        if not rank.finished and rank.current_phase == when:
            durations.append(rank.unreported_seconds)
            if rank.log:
                sections.append((_titled("log", rank, ranks), "\n".join(rank.log)))
    unexpected_passes = [phase for phase in reported if phase.outcome in ("xpassed", "strict-xpassed")]
    return dataclasses.replace(
        unexpected_passes[0] if unexpected_passes else Phase(when=when),
        duration=max(durations, default=0.0),
        sections=sections,
        properties=_unique([pair for phase in reported for pair in phase.properties]),
        details=_merged_details(reported),
    )


def _merged_details(phases: list[Phase]) -> Json:
    """Return the details of all these phases: the union of each list, and the greatest of any other value."""
    values_by_name: dict[str, list[Any]] = {}
    for phase in phases:
        for name, value in phase.details.items():
            values_by_name.setdefault(name, []).append(value)
    merged: Json = {}
    for name, values in values_by_name.items():
        if isinstance(values[0], list):
            merged[name] = list(dict.fromkeys(itertools.chain(*values)))
        else:
            merged[name] = max(values)
    return merged


def _titled(title: str, rank: RankResult, ranks: Sequence[RankResult]) -> str:
    return f"{title} [rank {rank.rank}]" if len(ranks) > 1 else title


def _unique(pairs: list[tuple[str, object]]) -> list[tuple[str, object]]:
    return [pair for position, pair in enumerate(pairs) if pair not in pairs[:position]]


def _set_outcome(phases: dict[When, Phase], outcome: Phase) -> None:
    """Put a phase in its place, but keep what was gathered there from all ranks."""
    gathered = phases[outcome.when]
    phases[outcome.when] = dataclasses.replace(
        outcome,
        duration=gathered.duration,
        sections=gathered.sections,
        properties=gathered.properties,
        details=gathered.details,
    )
