"""Variables that hide devices: which of them count, and how they are written. `Vendor` knows what they leave."""

import re
from collections.abc import Iterator, Mapping

from pytest_hwmatrix._model.backends import spec_of

#: Stands for the number of cards where it is unknown.
MANY = 1 << 16
_LEADING_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,9})")
_RANGE = re.compile(r"([0-9]{1,4})-([0-9]{1,4})")
# These values mean "no cards". After the usual two come Slurm's, two of NVIDIA's container runtime, and HTCondor's.
_NO_CARDS = ("", "-1", "nodevfiles", "none", "void", "10000")


def masks_in_force(backend: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the masks that the backend's runtime obeys in this environment, innermost first."""
    spec = spec_of(backend)
    inner = [name for name in spec.masks if name in environment and name not in spec.outer_masks]
    outer = [name for name in spec.outer_masks if name in environment]
    return {name: environment[name] for name in inner[:1] + outer}


def innermost_mask(backend: str, environment: Mapping[str, str]) -> str | None:
    """Return the value of the mask that the backend's runtime applies last, if any is set."""
    return next(iter(masks_in_force(backend, environment).values()), None)


def describe_masks(masks: Mapping[str, str]) -> str:
    return ", ".join(f'{name}="{value}"' for name, value in masks.items())


def hides_all_on_purpose(masks: Mapping[str, str]) -> bool:
    """Whether one of the masks has a value that means "no cards".

    Any other mask that leaves no card is a mistake. Quotes are ignored, since an env file keeps them around a value.
    """
    return any(value.strip("\"' ").lower() in _NO_CARDS for value in masks.values())


def by_index(entry: str, count: int) -> int | None:
    """Return the index with which an entry of a mask starts, if it is that of one of `count` devices."""
    match = _LEADING_INTEGER.match(entry)
    if match is None:
        return None
    index = int(match[1])
    return index if 0 <= index < count else None


def entries_of(value: str) -> Iterator[str]:
    """Yield the entries of a mask, with each range such as 0-3 spelt out."""
    for entry in map(str.strip, value.split(",")):
        match = _RANGE.fullmatch(entry)
        if match:
            yield from map(str, range(int(match[1]), int(match[2]) + 1))
        else:
            yield entry
