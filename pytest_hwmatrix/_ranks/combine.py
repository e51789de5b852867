"""One verdict from the results of all ranks, led by the rank at fault. A pure function."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pytest_hwmatrix._process.blame import is_waiting_for_peers, main_thread, tells_of_lost_peer
from pytest_hwmatrix._ranks.results import PHASES, Phase, RankResult, When

_OUR_FRAMES = ("/_pytest/", "/pluggy/", "/pytest_hwmatrix/", "/unittest/", "<string>")


class Verdict(NamedTuple):
    phases: dict[When, Phase]
    #: The test's body crashed or hung, which an xfail mark may have expected.
    crashed: bool = False


class _Finding(NamedTuple):
    rank: RankResult
    kind: Literal["failed", "xfailed", "skipped", "died", "stuck", "waiting"]
    phase: Phase


def combine(ranks: Sequence[RankResult], test_path: str, timeout: float | None = None) -> Verdict:
    """`timeout` is the limit that ran out, if one did."""
    phases = {when: _passed(when, ranks) for when in PHASES}
    if (doubt := _lack_of_evidence(ranks)) is not None:
        _replace(phases, Phase(when="setup", outcome="failed", message=doubt, text=doubt))
        return Verdict(phases)
    findings = _by_blame([finding for rank in ranks for finding in _findings(rank, test_path, timeout)])
    in_body = [finding for finding in findings if finding.phase.when != "teardown"]
    skips = [finding for finding in in_body if finding.kind == "skipped"]
    crashed = False
    if len(skips) == len(ranks):
        findings = [finding for finding in findings if finding not in skips]
        _replace(phases, min(skips, key=lambda finding: finding.rank.rank).phase)
    elif in_body:
        cleanup = [each for each in findings[1:] if each.phase.when == "teardown" and _is_cause(each)]
        lead, told = findings[0], [finding for finding in findings if finding not in cleanup]
        when: When = "setup" if lead.phase.when == "setup" else "call"
        _replace(phases, dataclasses.replace(_tell(told, ranks), when=when))
        crashed = lead.kind in ("died", "stuck", "waiting") and lead.phase.when == "call"
        findings = cleanup
    if findings:
        _replace(phases, _tell(findings, ranks))
    return Verdict(phases, crashed)


def _lack_of_evidence(ranks: Sequence[RankResult]) -> str | None:
    """A pass needs every phase of every rank. Ranks that did not finish are findings of their own."""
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


def _findings(rank: RankResult, test_path: str, timeout: float | None) -> list[_Finding]:
    found = [_Finding(rank, phase.outcome, phase) for phase in rank.setbacks]  # type: ignore[arg-type]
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
    return [*found, _Finding(rank, kind, phase)]


def _is_cause(finding: _Finding) -> bool:
    return finding.kind not in ("stuck", "waiting") and not tells_of_lost_peer(finding.phase.message)


def _by_blame(findings: list[_Finding]) -> list[_Finding]:
    def blame(finding: _Finding) -> tuple[int, float]:
        if _is_cause(finding):
            # An expected failure on one rank excuses no other failure.
            return int(finding.kind == "xfailed"), finding.phase.at
        return {"stuck": 2, "waiting": 4}.get(finding.kind, 3), finding.phase.at

    return sorted(findings, key=blame)


def _tell(findings: list[_Finding], ranks: Sequence[RankResult]) -> Phase:
    """The first finding, with an account of every rank."""
    lead = findings[0]
    if lead.kind == "xfailed":
        return lead.phase
    if len(ranks) == 1 and lead.kind == "failed":
        return lead.phase
    paragraphs = [_paragraph(finding, lead, ranks) for finding in findings]
    silent = [str(rank.rank) for rank in ranks if all(finding.rank is not rank for finding in findings)]
    if silent:
        paragraphs.append(f"Finished without a failure: rank {', '.join(silent)}.")
    if lead.kind in ("stuck", "waiting"):
        paragraphs.append("If the test only needs longer, raise `timeout` in its marker.")
    message = f"{_name(lead.rank, ranks)}{':' if lead.kind == 'failed' else ''} {_deed(lead)}"
    return dataclasses.replace(lead.phase, outcome="failed", message=message, text="\n\n".join(paragraphs))


def _name(rank: RankResult, ranks: Sequence[RankResult]) -> str:
    return f"rank {rank.rank}" if len(ranks) > 1 else "the test's process"


def _deed(finding: _Finding) -> str:
    if finding.kind == "skipped":
        return f"skipped ({finding.phase.message}), but a test must skip on all of its ranks or on none"
    return finding.phase.message


def _paragraph(finding: _Finding, lead: _Finding, ranks: Sequence[RankResult]) -> str:
    phase = finding.phase
    deed = f"failed in {phase.when}" if finding.kind in ("failed", "xfailed") else _deed(finding)
    place = f" at {phase.path}:{phase.line}" if phase.path else ""
    follows = finding.rank is not lead.rank and not _is_cause(finding) and lead.kind not in (finding.kind, "waiting")
    blocked_by_lead = follows and (finding.kind != "stuck" or _is_cause(lead))
    note = f" [a consequence of rank {lead.rank.rank}]" if blocked_by_lead else ""
    heading = f"{_name(finding.rank, ranks)} ({finding.rank.device}){place}: {deed}{note}"
    # The traceback of a lost connection is long, and says nothing about the fault.
    body = phase.message if note and finding.kind in ("failed", "xfailed") else phase.text
    return f"{heading}\n\n{body}".rstrip()
