"""Finds which of a backend's devices are joined by NVLink or by peer access."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

from pytest_hwmatrix._model.inventory import Device, Inventory
from pytest_hwmatrix._model.needs import Needs

T = TypeVar("T")


class Wiring:
    """The links between the devices of one backend."""

    def __init__(self, inventory: Inventory, backend: str, *, as_if_repaired: bool = False) -> None:
        """With `as_if_repaired`, faulty links count too, as do those that a faulty card would probably have."""
        self._inventory = inventory
        self._backend = backend
        self._repaired = as_if_repaired
        peers = inventory.backend(backend).peers
        self._peers = None if peers is None else frozenset(peers)

    def link_test_for(self, needs: Needs) -> Callable[[Device, Device], bool]:
        """Return a function that tells whether two devices are linked in the ways that a case needs."""

        def are_linked(first: Device, second: Device) -> bool:
            if needs.nvlink and not self._have_nvlink(first, second):
                return False
            return not needs.p2p or self._have_peer_access(first, second)

        return are_linked

    def _have_nvlink(self, first: Device, second: Device) -> bool:
        kind = self._kind(first, second)
        if not self._repaired:
            return kind == "nvlink"
        if kind == "unknown" and (first.problem or second.problem):
            return any(card.nvlinks for card in self._inventory.cards)
        return kind in ("nvlink", "nvlink-broken")

    def _have_peer_access(self, first: Device, second: Device) -> bool:
        if self._repaired:
            if first.problem or second.problem:
                return not self._healthy_devices_lack_peer_access()
            if self._kind(first, second) == "nvlink-broken":
                return True
        if self._peers is None:
            return False
        return (first.index, second.index) in self._peers or (second.index, first.index) in self._peers

    def _healthy_devices_lack_peer_access(self) -> bool:
        """Whether this machine is known to have no peer access, so that a repaired device would have none either."""
        has_healthy_pair = len(self._inventory.backend(self._backend).devices) >= 2
        return has_healthy_pair and self._peers is not None and not self._peers

    def is_slice(self, device: Device) -> bool:
        """Whether a device is a MIG slice of a card."""
        card = self._inventory.card_of(device)
        if card is not None:
            return bool(card.mig)
        return any(card.mig for card in self._inventory.cards_of(self._backend))  # a slice has its own UUID

    def why_no_group(self, needs: Needs, devices: Sequence[Device]) -> str:
        """Say why these devices have no linked group that is large enough."""
        if needs.nvlink and any(map(self.is_slice, devices)):
            return "MIG is on, which switches NVLink off"
        if needs.nvlink and any(self._kind(*pair) == "unknown" for pair in itertools.combinations(devices, 2)):
            source = self._inventory.sources.get("nvml")
            detail = f" (NVML: {source.detail})" if source and source.detail else ""
            return f"how the {len(devices)} devices are linked is unknown{detail}"
        if needs.p2p and self._peers is None:
            return f"peer access between the {len(devices)} devices is unknown"
        largest = len(largest_group(devices, self.link_test_for(needs)))
        if largest < 2:
            return f"found {len(devices)}, but no such pair"
        return f"found {len(devices)}, but the largest such group has {largest}"

    def fault_among(self, devices: Sequence[Device]) -> str | None:
        """Describe the first broken link between these devices, if there is one."""
        for pair in itertools.combinations(devices, 2):
            link = self._inventory.link(*pair)
            if link is not None and link.problem:
                first, second = (self._inventory.device_string(self._backend, device.index) for device in pair)
                return f"the NVLink between {first} and {second} is broken: {link.problem}"
        return None

    def _kind(self, first: Device, second: Device) -> str:
        link = self._inventory.link(first, second)
        return "unknown" if link is None else link.kind


def linked_group(devices: Sequence[T], size: int, linked: Callable[[T, T], bool]) -> list[T] | None:
    """Return the first group of `size` devices, in the order given, of which every two are linked."""
    neighbours = _neighbours(devices, linked)
    positions = _extend([], _all_positions(devices), size, neighbours)
    if positions is None:
        return None
    return [devices[position] for position in positions]


def largest_group(devices: Sequence[T], linked: Callable[[T, T], bool]) -> list[T]:
    """Return the largest group of devices of which every two are linked."""
    neighbours = _neighbours(devices, linked)
    best: list[int] = []
    while larger := _extend([], _all_positions(devices), len(best) + 1, neighbours):
        best = larger
    return [devices[position] for position in best]


# This is the search for a clique. A set of devices is an integer, with a bit for each position in `devices`.


def _all_positions(devices: Sequence[object]) -> int:
    return (1 << len(devices)) - 1


def _neighbours(devices: Sequence[T], linked: Callable[[T, T], bool]) -> list[int]:
    """Return, for each device, the set of those that are linked to it."""
    neighbours = [0] * len(devices)
    for first, second in itertools.combinations(range(len(devices)), 2):
        if linked(devices[first], devices[second]):
            neighbours[first] |= 1 << second
            neighbours[second] |= 1 << first
    return neighbours


def _extend(group: list[int], candidates: int, size: int, neighbours: list[int]) -> list[int] | None:
    """Grow a group to `size` from the set of `candidates`, each of which is linked to all of its members."""
    if len(group) == size:
        return group
    while _has_colours(candidates, size - len(group), neighbours):
        first = _lowest(candidates)
        candidates &= ~(1 << first)
        complete = _extend([*group, first], candidates & neighbours[first], size, neighbours)
        if complete:
            return complete
    return None


def _has_colours(candidates: int, wanted: int, neighbours: list[int]) -> bool:
    """Whether a greedy colouring of the candidates takes at least the `wanted` number of colours.

    Linked devices get different colours, so no group is larger than the number of colours.
    """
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
    """Return the lowest position in a set."""
    return (bits & -bits).bit_length() - 1
