"""Bandwidth and transport, against what the wiring should give."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_hwmatrix._model.inventory import FAST_LINKS, Device, Inventory
from pytest_hwmatrix._model.words import listed
from pytest_hwmatrix._smoke.results import Route, SmokeRank, Timing

_MIB = 1 << 20
#: Below this, latency dominates, and NVLink looks like PCIe.
LARGE_MESSAGE = 128 * _MIB
# Nominal GB/s per link in one direction, by compute capability.
_NVLINK_SPEEDS = {"6.0": 20, "7.0": 25, "7.5": 25, "8.0": 25, "8.6": 14, "9.0": 25, "10.0": 50, "10.3": 50}
# What NCCL plans for over PCIe 3 x16. Each generation doubles it.
_PCIE_3_X16 = 12


class Expectation(NamedTuple):
    wiring: str
    bandwidth: float
    #: The share of it below which something is wrong. Healthy bridged H100s reach 39% of their nominal speed.
    floor: float


def message_sizes(backend: str, devices: Sequence[Device], *, real: bool) -> list[int]:
    if backend == "cpu" or not real:
        return [_MIB // 32, _MIB, 8 * _MIB]
    room = min((device.memory_bytes or 0 for device in devices), default=0) // 8 or 16 * _MIB
    return [size for size in (_MIB // 32, _MIB, 16 * _MIB, 256 * _MIB) if size <= room]


def timings(ranks: Sequence[SmokeRank]) -> tuple[Timing, ...]:
    """A collective is as slow as its slowest rank."""
    found = []
    for measured in zip(*(rank.seconds for rank in ranks), strict=False):
        size, seconds = max(measured)
        algorithm = size / seconds / 1e9
        bus = algorithm * 2 * (len(ranks) - 1) / len(ranks)
        found.append(Timing(size_bytes=size, seconds=seconds, algorithm_bandwidth=algorithm, bus_bandwidth=bus))
    return tuple(found)


def expectation(inventory: Inventory, devices: Sequence[Device]) -> Expectation | None:
    links = [inventory.link(*pair) for pair in itertools.combinations(devices, 2)]
    if not links or any(link is None or link.kind not in ("nvlink", "pcie") for link in links):
        return None
    counts = [link.count or 0 for link in links if link is not None and link.kind == "nvlink"]
    if len(counts) == len(links):
        speed = min(_NVLINK_SPEEDS.get(device.arch or "", 0) for device in devices) * min(counts)
        return Expectation("NVLink", speed, 0.3) if speed else None
    # One hop over PCIe sets the pace of the whole ring. Without peer access it goes through the host, slowly.
    slots = [(card.pcie_generation, card.pcie_width) for card in filter(None, map(inventory.card_of, devices))]
    lanes = [2.0 ** (generation - 3) * width / 16 for generation, width in slots if generation and width]
    return Expectation("PCIe", _PCIE_3_X16 * min(lanes), 0.1) if len(lanes) == len(devices) else None


def bandwidth_warning(measured: Sequence[Timing], expected: Expectation | None) -> str | None:
    large = [timing.bus_bandwidth for timing in measured if timing.size_bytes >= LARGE_MESSAGE]
    if expected is None or not large or max(large) >= expected.floor * expected.bandwidth:
        return None
    return (
        f"large messages reach {max(large):.1f} GB/s of bus bandwidth, "
        f"where this {expected.wiring} wiring is rated at {expected.bandwidth:.0f} GB/s"
    )


def transport_warnings(
    inventory: Inventory, devices: Sequence[Device], routes: Sequence[Route], paths: set[str]
) -> Iterator[str]:
    def kind(one: int, other: int) -> str | None:
        link = inventory.link(devices[one], devices[other]) if max(one, other) < len(devices) else None
        return link.kind if link else None

    detours = {
        (min(route.ranks), max(route.ranks), route.kind)
        for route in routes
        if route.kind != "P2P" and kind(*route.ranks) in FAST_LINKS
    }
    for one, other, transport in sorted(detours):
        wiring = FAST_LINKS[str(kind(one, other))]
        yield f"ranks {one} and {other} are joined by {wiring}, but NCCL sends their data via {transport}"
    all_linked = all(kind(*pair) == "nvlink" for pair in itertools.combinations(range(len(devices)), 2))
    if len(devices) > 1 and all_linked and paths and not detours and not paths & {"NVL", "NVB"}:
        yield f"every pair is joined by NVLink, but NCCL planned its rings over {listed(sorted(paths))}"
