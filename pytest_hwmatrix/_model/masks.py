"""Variables that hide devices: which of them count, and what they leave."""

import re
from collections.abc import Iterator, Mapping, Sequence

from pytest_hwmatrix._model.backends import BackendSpec, spec_of

#: Stands for the number of cards where it is unknown.
MANY = 1 << 16
_LEADING_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,9})")
_RANGE = re.compile(r"([0-9]{1,4})-([0-9]{1,4})")
# Beside the usual two: Slurm's word, those of NVIDIA's container runtime, and HTCondor's number.
_NO_CARDS = ("", "-1", "nodevfiles", "none", "void", "10000")
_TILE = re.compile(r"[0-9]+\.[0-9]+")


def masks_in_force(backend: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Innermost first, and without those that the runtime ignores."""
    spec = spec_of(backend)
    inner = [name for name in spec.masks if name in environment and name not in spec.outer_masks]
    return {name: environment[name] for name in (*inner[:1], *spec.outer_masks) if name in environment}


def innermost_mask(backend: str, environment: Mapping[str, str]) -> str | None:
    return next(iter(masks_in_force(backend, environment).values()), None)


def describe_masks(masks: Mapping[str, str]) -> str:
    return ", ".join(f'{name}="{value}"' for name, value in masks.items())


def hides_all_on_purpose(masks: Mapping[str, str]) -> bool:
    """Any other mask that leaves no card is a mistake. An env file keeps the quotes around a value."""
    return any(value.strip("\"' ").lower() in _NO_CARDS for value in masks.values())


def by_index(entry: str, count: int) -> int | None:
    match = _LEADING_INTEGER.match(entry)
    return int(match[1]) if match and 0 <= int(match[1]) < count else None


def left_by_masks(backend: str, environment: Mapping[str, str], count: int) -> Sequence[int | str]:
    """Which of `count` devices a process sees, in its order. Each is the driver's number, or a name such as a UUID."""
    spec = spec_of(backend)
    left: Sequence[int | str] = range(count)
    for name, value in reversed(masks_in_force(backend, environment).items()):
        is_selector = spec.devices_are_cores and ":" in value  # a language of its own, as in level_zero:*
        if name not in spec.count_masks and not is_selector:
            left = _apply(spec, name, value, left)
    return left


def _apply(spec: BackendSpec, variable: str, value: str, offered: Sequence[int | str]) -> list[int | str]:
    chosen: list[int | str] = []
    for device in _named(spec, value, offered):
        if device not in chosen:
            chosen.append(device)
        elif variable in spec.outer_masks:
            break
        elif not spec.masks_skip_repeats:
            return []
    numbers = [device for device in chosen if isinstance(device, int)]
    return [] if spec.masks_must_ascend and numbers != sorted(numbers) else chosen


def _named(spec: BackendSpec, value: str, offered: Sequence[int | str]) -> Iterator[int | str]:
    """Up to the first entry that names no device."""
    if spec.devices_are_cores or spec.binding_variable:
        offered = range(MANY)  # these are the host's ids, which go beyond the number of cards
    for entry in _entries(value):
        if entry.startswith(("GPU-", "MIG-")) or (spec.devices_are_cores and _TILE.fullmatch(entry)):
            yield entry
        elif (index := by_index(entry, len(offered))) is not None:
            yield offered[index]
        else:
            return


def _entries(value: str) -> Iterator[str]:
    for entry in map(str.strip, value.split(",")):
        match = _RANGE.fullmatch(entry)
        yield from map(str, range(int(match[1]), int(match[2]) + 1)) if match else [entry]
