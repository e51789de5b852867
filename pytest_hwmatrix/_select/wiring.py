"""Which of a backend's devices are joined by NVLink or by peer access."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from pytest_hwmatrix._model.inventory import Device, Inventory
from pytest_hwmatrix._model.needs import Needs

T = TypeVar("T")


class Wiring:
    def __init__(self, inventory: Inventory, backend: str, *, as_if_repaired: bool = False) -> None:
        """`as_if_repaired` counts faulty links, and those that a faulty card would probably have."""
        self._inventory = inventory
        self._backend = backend
        self._repaired = as_if_repaired
        peers = inventory.backend(backend).peers
        self._peers = None if peers is None else frozenset(peers)

    def test_for(self, needs: Needs) -> Callable[[Device, Device], bool]:
        return lambda one, other: (
            (not needs.nvlink or self.nvlink(one, other)) and (not needs.p2p or self.peer_access(one, other))
        )

    def nvlink(self, one: Device, other: Device) -> bool:
        kind = self._kind(one, other)
        if self._repaired and kind == "unknown" and (one.problem or other.problem):
            return any(card.nvlinks for card in self._inventory.cards)
        return kind == "nvlink" or (self._repaired and kind == "nvlink-broken")

    def peer_access(self, one: Device, other: Device) -> bool:
        if self._repaired and (one.problem or other.problem):
            return self._peers is None or bool(self._peers) or len(self._inventory.backend(self._backend).devices) < 2
        if self._repaired and self._kind(one, other) == "nvlink-broken":
            return True
        return self._peers is not None and not self._peers.isdisjoint(
            ((one.index, other.index), (other.index, one.index))
        )

    def is_slice(self, device: Device) -> bool:
        card = self._inventory.card_of(device)
        if card is not None:
            return bool(card.mig)
        return any(card.mig for card in self._inventory.cards_of(self._backend))  # a slice has its own UUID

    def describe(self, needs: Needs, devices: Sequence[Device]) -> str:
        """Why no group is large enough."""
        if needs.nvlink and any(map(self.is_slice, devices)):
            return "MIG is on, which switches NVLink off"
        if needs.nvlink and any(self._kind(*pair) == "unknown" for pair in itertools.combinations(devices, 2)):
            source = self._inventory.sources.get("nvml")
            detail = f" (NVML: {source.detail})" if source and source.detail else ""
            return f"how the {len(devices)} devices are linked is unknown{detail}"
        if needs.p2p and self._peers is None:
            return f"peer access between the {len(devices)} devices is unknown"
        largest = len(largest_group(devices, self.test_for(needs)))
        if largest < 2:
            return f"found {len(devices)}, but no such pair"
        return f"found {len(devices)}, but the largest such group has {largest}"

    def fault_among(self, devices: Sequence[Device]) -> str | None:
        for pair in itertools.combinations(devices, 2):
            link = self._inventory.link(*pair)
            if link is not None and link.problem:
                one, other = (self._inventory.device_string(self._backend, device.index) for device in pair)
                return f"the NVLink between {one} and {other} is broken: {link.problem}"
        return None

    def _kind(self, one: Device, other: Device) -> str:
        link = self._inventory.link(one, other)
        return "unknown" if link is None else link.kind


def linked_group(devices: Sequence[T], size: int, linked: Callable[[T, T], bool]) -> list[T] | None:
    """The first such group in the order given."""
    found = _extend([], (1 << len(devices)) - 1, size, _neighbours(devices, linked))
    return None if found is None else [devices[position] for position in found]


def largest_group(devices: Sequence[T], linked: Callable[[T, T], bool]) -> list[T]:
    neighbours = _neighbours(devices, linked)
    best: list[int] = []
    while larger := _extend([], (1 << len(devices)) - 1, len(best) + 1, neighbours):
        best = larger
    return [devices[position] for position in best]


def _neighbours(devices: Sequence[T], linked: Callable[[T, T], bool]) -> list[int]:
    """For each device, the positions of its peers as a bit set."""
    neighbours = [0] * len(devices)
    for i, one in enumerate(devices):
        for j in range(i):
            if linked(devices[j], one):
                neighbours[i] |= 1 << j
                neighbours[j] |= 1 << i
    return neighbours


def _extend(group: list[int], candidates: int, size: int, neighbours: list[int]) -> list[int] | None:
    if len(group) == size:
        return group
    while _has_colours(candidates, size - len(group), neighbours):
        first = _lowest(candidates)
        candidates &= ~(1 << first)
        if found := _extend([*group, first], candidates & neighbours[first], size, neighbours):
            return found
    return None


def _has_colours(candidates: int, wanted: int, neighbours: list[int]) -> bool:
    """Linked devices get different colours, so no group is larger than the number of colours."""
    for _ in range(wanted):
        if not candidates:
            return False
        same_colour = candidates
        while same_colour:
            first = _lowest(same_colour)
            candidates &= ~(1 << first)
            same_colour &= ~(1 << first | neighbours[first])
    return True


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1
