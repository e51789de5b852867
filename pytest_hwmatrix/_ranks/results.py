"""What a rank reports about one test."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._process.blame import is_waiting_for_peers

When = Literal["setup", "call", "teardown"]
PHASES: tuple[When, ...] = ("setup", "call", "teardown")
NON_PASSES = ("failed", "skipped", "xfailed")


@dataclass(kw_only=True)
class Phase:
    """pytest's report of one phase, as plain data."""

    when: When
    #: "strict-xpassed" is a pass that a strict xfail turns into a failure, if all ranks agree.
    outcome: Literal["passed", "failed", "skipped", "xfailed", "xpassed", "strict-xpassed"] = "passed"
    #: One line: the exception, or the reason for a skip or an xfail.
    message: str = ""
    #: The traceback, as pytest shows it.
    text: str = ""
    path: str = ""
    line: int = 0
    #: The last frame in the project's own code, where there was a traceback.
    where: str | None = None
    duration: float = 0.0
    #: When it ended, on the wall clock.
    at: float = 0.0
    sections: list[tuple[str, str]] = field(default_factory=list)
    properties: list[tuple[str, object]] = field(default_factory=list)
    #: Of a failure: the exception and its causes.
    exception: list[Json] = field(default_factory=list)
    #: Of a failure: the rank died or timed out, or its collective library says that another rank is gone.
    crashed: bool = False
    lost_peer: bool = False
    #: Our own attribute of the report.
    details: Json = field(default_factory=dict)


@dataclass(kw_only=True)
class RankResult:
    rank: int
    device: str
    #: It has joined the group and found the test.
    started: bool = False
    phases: list[Phase] = field(default_factory=list)
    finished: bool = False
    #: How it ended instead, to follow its name in a sentence.
    death: str | None = None
    died_at: float = 0.0
    #: How long it had been in its current phase when it died or was stopped.
    unreported_seconds: float = 0.0
    #: faulthandler's dump, after a crash or when it was stopped.
    stacks: str = ""
    #: Then: whether it was ahead of the others in its collectives, and its first open call as a sentence.
    is_ahead: bool = False
    wait: str | None = None
    #: The log records of the phase that it has not reported.
    log: list[str] = field(default_factory=list)
    stdout: str = ""
    stderr: str = ""
    warnings: list[Json] = field(default_factory=list)
    #: How many operations it has issued on each group. None if this rank must not run another test.
    group_state: dict[str, int | None] | None = None

    @property
    def is_waiting(self) -> bool:
        return self.is_ahead or is_waiting_for_peers(self.stacks)

    @property
    def current_phase(self) -> When:
        if not self.phases:
            return "setup"
        first = self.phases[0]
        return "call" if len(self.phases) == 1 and first.outcome == "passed" else "teardown"

    @property
    def misreported(self) -> str | None:
        """How a finished rank's account differs from that of a whole test, to follow its name in a sentence."""
        reported = [phase.when for phase in self.phases]
        was_set_up = not self.phases or self.phases[0].outcome == "passed"
        expected = [when for when in PHASES if was_set_up or when != "call"]
        # A rank that could not join the group or find the test has only that failure to report.
        could_not_start = not self.started and reported == ["setup"] and self.phases[0].outcome == "failed"
        if reported == expected or could_not_start:
            return None
        missing = [when for when in expected if when not in reported]
        return f"did not report its {missing[0]}" if missing else f"reported the phases {', '.join(reported)}"

    @property
    def non_passes(self) -> list[Phase]:
        return [phase for phase in self.phases if phase.outcome in NON_PASSES]


class Disagreement(NamedTuple):
    """Calls of the ranks that can't work together."""

    message: str
    text: str
    path: str
    line: int
    when: When


class TeamResult(NamedTuple):
    ranks: Sequence[RankResult]
    #: The limit that ran out, if one did.
    timeout: float | None = None
    disagreement: Disagreement | None = None


def are_in_step(ranks: Sequence[RankResult]) -> bool:
    """False after a stray collective on any group. A group's non-members don't list it."""
    counts: dict[str, int | None] = {}
    return all(
        rank.group_state is not None
        and all(counts.setdefault(group, count) == count for group, count in rank.group_state.items())
        for rank in ranks
    )
