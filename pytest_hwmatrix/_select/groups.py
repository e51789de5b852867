"""Finding devices of which every pair is linked. That is a clique: a DGX-1 joins eight GPUs, but only in fours."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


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
