"""What a smoke test found, as data and for people."""

from dataclasses import dataclass
from typing import Literal

from pytest_hwmatrix._model.words import count_of, listed, printable
from pytest_hwmatrix._ranks.results import tells_of_lost_peer
from pytest_hwmatrix._select.contract import Breach

SCHEMA = 1
ASK_THE_DOCTOR = "`hwmatrix doctor` looks at the other layers."
PHASES = ("start-up", "rendezvous", "all-reduce", "broadcast", "all-gather", "send/receive", "bandwidth", "done")


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The speed of the all-reduce at one message size."""

    size_bytes: int
    seconds: float
    #: In GB/s, as nccl-tests defines them.
    algorithm_bandwidth: float
    bus_bandwidth: float


@dataclass(frozen=True, kw_only=True)
class SmokeRank:
    """How far one rank of a smoke test got."""

    rank: int
    pid: int | None = None
    device: str
    #: The last phase that it entered.
    phase: str = PHASES[0]
    #: "waiting" is a rank that was blocked on its peers when the run was stopped.
    ending: Literal["passed", "wrong data", "raised", "died", "stuck", "waiting"] = "stuck"
    problem: str | None = None
    #: The phases that the collective library has no operations for.
    left_out: tuple[str, ...] = ()
    #: (bytes, seconds per all-reduce)
    seconds: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Route:
    """The transport that NCCL chose from one rank to another."""

    ranks: tuple[int, int]
    #: "P2P", "SHM" or "NET".
    kind: str
    detail: str


@dataclass(frozen=True, kw_only=True)
class SmokeRun:
    """The result of one backend's smoke test."""

    backend: str
    collective: str | None
    status: Literal["passed", "failed", "not-run"]
    reason: str | None = None
    world_size: int = 0
    ranks: tuple[SmokeRank, ...] = ()
    remedy: str | None = None
    timings: tuple[Timing, ...] = ()
    #: What the wiring should give for large messages, in GB/s.
    expected_bus_bandwidth: float | None = None
    #: A summary of `routes`, or "unknown". None for libraries other than NCCL.
    transport: str | None = None
    routes: tuple[Route, ...] = ()
    #: After a hang or wrong data: the pairs of devices that fail alone, and whether NCCL_P2P_DISABLE=1 helps.
    failing_pairs: tuple[tuple[str, str], ...] | None = None
    cured_without_p2p: bool | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def explain_failure(ranks: tuple[SmokeRank, ...], timeout: float) -> str | None:
    """Name the ranks that failed and their phase, or return None if all passed.

    Ranks that only lost their peer are left out.
    """
    failed = [rank for rank in ranks if rank.ending != "passed"]
    if not failed:
        return None
    causes = [rank for rank in failed if rank.problem and not tells_of_lost_peer(rank.problem)]
    if causes:
        return "; ".join(map(_describe_problem, causes))
    if all(rank.problem for rank in failed):
        return _describe_problem(failed[0])
    suspects = [rank for rank in failed if rank.ending == "stuck"] or failed
    phase = min((rank.phase for rank in suspects), key=PHASES.index)
    stuck = [rank for rank in suspects if rank.phase == phase]
    who = listed(f"rank {rank.rank} ({rank.device})" for rank in stuck)
    others = len(failed) - len(stuck)
    waiting = f"; {count_of(others, 'other rank')} waited" if others else ""
    return f"{who} did not finish {phase} within {timeout:g} s{waiting}"


def _describe_problem(rank: SmokeRank) -> str:
    return f"rank {rank.rank} ({rank.device}) {rank.problem} in {rank.phase}"


def headline(run: SmokeRun) -> str:
    """Say in one line how a smoke test went."""
    if not run.ranks:
        return printable(f"{run.backend}: {run.status.replace('-', ' ')}: {run.reason}")
    text = f"{run.backend}: {run.collective} on {count_of(run.world_size, 'rank')} {run.status}"
    return printable(f"{text}: {run.reason}" if run.reason else text)


def details(run: SmokeRun) -> list[str]:
    """Return the lines under the headline: the notes, the transport, the timings, the warnings and the remedy."""
    lines = list(run.notes)
    if run.transport:
        lines.append(f"transport: {run.transport}")
    lines += [
        f"all-reduce of {timing.size_bytes >> 10:>6} KiB: {timing.seconds * 1e3:8.3f} ms, "
        f"algbw {timing.algorithm_bandwidth:6.2f} GB/s, busbw {timing.bus_bandwidth:6.2f} GB/s"
        for timing in run.timings
    ]
    if run.timings and run.expected_bus_bandwidth:
        lines.append(f"the wiring is rated at {run.expected_bus_bandwidth:.0f} GB/s, for large messages")
    lines += [f"warning: {warning}" for warning in run.warnings]
    if run.remedy:
        lines.append(f"remedy: {run.remedy}")
    return [printable(line) for line in lines]


def describe(run: SmokeRun) -> str:
    return "\n  ".join([headline(run), *details(run)])


def smoke_breaches(runs: list[SmokeRun]) -> list[Breach]:
    """List the breaches of a contract's `smoke` term, one for each run that has not passed."""
    return [
        Breach(
            promised="smoke",
            found=f"that it {'fails' if run.status == 'failed' else 'does not run'} on {run.backend}",
            cause=f"{run.reason}. {run.remedy or ''}".strip(),
        )
        for run in runs
        if run.status != "passed"
    ]


def brief(run: SmokeRun) -> str:
    """Describe a run by its headline, notes and warnings, without its timings."""
    remarks = [*run.notes, *(f"warning: {warning}" for warning in run.warnings)]
    return "\n  ".join([headline(run), *map(printable, remarks)])
