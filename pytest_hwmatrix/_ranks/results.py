"""What a rank reports about one test, the trail in which it notes that, and the signs that it only waits for others."""

import io
import linecache
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import is_raised_by_torch, message_of, root_causes
from pytest_hwmatrix._process.channel import from_json, to_json

_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Connection refused|Socket closed|remote process exited|"
    r"ncclRemoteError|communicator was aborted|Timed out waiting \d+ms for (recv|send)|"
    r"Application timeout caused pair closure|Watchdog caught collective operation timeout",
    re.IGNORECASE,
)
_FRAME = re.compile(r'File "(?P<path>.*)", line (?P<line>\d+),? in (?P<function>\S+)')
#: The share of a core below which a process counts as asleep.
_IDLE = 0.05
_WAITING_PLACES = ("/torch/distributed/", "/torch/nn/parallel/", "/pytest_hwmatrix/_torch/private.py")
_TORCHS_WAITS = ("_engine_run_backward", "synchronize")
When = Literal["setup", "call", "teardown"]
PHASES: tuple[When, ...] = ("setup", "call", "teardown")
#: A warning's text, category, path and line.
Warned = tuple[str, str, str, int]
NON_PASSES = ("failed", "skipped", "xfailed")
_SIZE_LIMIT = 1 << 20


def has_lost_a_peer(error: BaseException) -> bool:
    """Say whether an exception only follows from the end of another rank."""
    return bool(root_causes(error, _is_lost_peer))


def _is_lost_peer(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError for everything, so its words have to tell. Nobody else's count."""
    return isinstance(error, RuntimeError) and is_raised_by_torch(error) and tells_of_lost_peer(message_of(error))


def tells_of_lost_peer(error: str) -> bool:
    """For the words of a collective library."""
    return bool(_LOST_PEER.search(error))


def main_thread(stacks: str) -> list[tuple[str, int, str]]:
    """(path, line, function), innermost first, from faulthandler's dump. It lists the main thread last."""
    last = re.split(r"(?m)^(?:Current thread|Thread) 0x", stacks)[-1]
    return [(path.replace(os.sep, "/"), int(line), function) for path, line, function in _FRAME.findall(last)]


def is_asleep_in_torch(stacks: str, cpu_share: float) -> bool:
    """In a wait that no call of ours can see: a work's own, a functional collective's or that of DDP's backward."""
    frames = [frame for frame in main_thread(stacks) if "/pytest_hwmatrix/" not in frame[0]]
    if not frames or cpu_share > _IDLE:
        return False
    path, line, function = frames[0]
    if "/torch/futures/" in path:  # anybody may complete a future
        return False
    is_torchs_wait = "/torch/distributed/" in path or path.endswith("/torch/_ops.py") or function in _TORCHS_WAITS
    return is_torchs_wait or bool(re.search(r"\bwait(_tensor)?\(", linecache.getline(path, line)))


def is_waiting_for_peers(stacks: str) -> bool:
    paths = [path for path, _, _ in main_thread(stacks)]
    # A simulated device adds frames of ours on top.
    innermost = next((path for path in paths if "/pytest_hwmatrix/_simulate/" not in path), "")
    return any(place in innermost for place in _WAITING_PLACES)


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
    #: The fields of its `Details`.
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
    warnings: list[Warned] = field(default_factory=list)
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


def label_of(rank: int, world_size: int) -> str:
    return f"[rank {rank}] " if world_size > 1 else ""


def trail_path(folder: str | Path, rank: int) -> Path:
    return Path(folder, f"trail-{rank}")


class TrailWriter:
    def __init__(self, path: Path) -> None:
        self._file = io.FileIO(path, "a")

    def note(self, kind: str, content: Any = None) -> None:
        """In one write, so that threads need no lock."""
        self._file.write(to_json([kind, content]).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


class TrailReader:
    def __init__(self, path: Path) -> None:
        self._file, self._partial = io.FileIO(path, "a+"), b""
        self._file.seek(0)

    def restart(self) -> None:
        """Forgets what has been noted since the last test. The rank must be idle."""
        self._partial = b""
        if self._file.seek(0, io.SEEK_END) > _SIZE_LIMIT:
            self._file.truncate(self._file.seek(0))

    def read(self) -> list[Any]:
        """Return the new entries."""
        *lines, self._partial = (self._partial + self._file.readall()).split(b"\n")
        return [from_json(line.decode()) for line in lines]

    def close(self) -> None:
        self._file.close()
