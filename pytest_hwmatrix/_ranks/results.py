"""What a rank reports about one test."""

from dataclasses import dataclass, field
from typing import Literal

from pytest_hwmatrix._model.codec import Json

When = Literal["setup", "call", "teardown"]
PHASES: tuple[When, ...] = ("setup", "call", "teardown")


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
    duration: float = 0.0
    #: When it ended, on the wall clock.
    at: float = 0.0
    sections: list[tuple[str, str]] = field(default_factory=list)
    properties: list[tuple[str, object]] = field(default_factory=list)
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
    #: faulthandler's dump, after a crash or when it was stopped.
    stacks: str = ""
    stdout: str = ""
    stderr: str = ""
    warnings: list[Json] = field(default_factory=list)
    #: Equal on all ranks if they are still in step. None if this rank must not run another test.
    group_state: list[int | None] | None = None

    @property
    def current_phase(self) -> When:
        if not self.phases:
            return "setup"
        first = self.phases[0]
        return "call" if len(self.phases) == 1 and first.outcome == "passed" else "teardown"

    @property
    def setbacks(self) -> list[Phase]:
        return [phase for phase in self.phases if phase.outcome in ("failed", "skipped", "xfailed")]
