"""A smoke test's result for people."""

from pytest_hwmatrix._model.contract import Breach
from pytest_hwmatrix._model.words import count_of, printable
from pytest_hwmatrix._smoke.results import SmokeRun


def headline(run: SmokeRun) -> str:
    if not run.ranks:
        return printable(f"{run.backend}: {run.status.replace('-', ' ')}: {run.reason}")
    text = f"{run.backend}: {run.collective} on {count_of(run.world_size, 'rank')} {run.status}"
    return printable(f"{text}: {run.reason}" if run.reason else text)


def details(run: SmokeRun) -> list[str]:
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
    """For a contract's `smoke` term."""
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
    """Without the timings."""
    remarks = [*run.notes, *(f"warning: {warning}" for warning in run.warnings)]
    return "\n  ".join([headline(run), *map(printable, remarks)])
