"""Variables that hide devices: which of them count, and how they are written. `Vendor` knows what they leave."""

import re
from collections.abc import Iterator, Mapping

from pytest_hwmatrix._model.backends import spec_of

#: Stands for the number of cards where it is unknown.
MANY = 1 << 16
_LEADING_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,9})")
_RANGE = re.compile(r"([0-9]{1,4})-([0-9]{1,4})")
# Beside the usual two: Slurm's word, those of NVIDIA's container runtime, and HTCondor's number.
_NO_CARDS = ("", "-1", "nodevfiles", "none", "void", "10000")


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


def entries_of(value: str) -> Iterator[str]:
    """Yield the entries of a mask, with each range such as 0-3 spelt out."""
    for entry in map(str.strip, value.split(",")):
        match = _RANGE.fullmatch(entry)
        if match:
            yield from map(str, range(int(match[1]), int(match[2]) + 1))
        else:
            yield entry
