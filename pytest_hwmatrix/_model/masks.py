"""Variables that hide devices."""

import re
from collections.abc import Mapping

from pytest_hwmatrix._model.backends import spec_of

_LEADING_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,9})")


def masks_in_force(backend: str, environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in spec_of(backend).masks if name in environment}


def describe_masks(masks: Mapping[str, str]) -> str:
    return ", ".join(f'{name}="{value}"' for name, value in masks.items())


def hides_on_purpose(value: str) -> bool:
    """The two spellings with which people switch devices off."""
    return value.strip() in ("", "-1")


def by_index(entry: str, count: int) -> int | None:
    match = _LEADING_INTEGER.match(entry)
    return int(match[1]) if match and 0 <= int(match[1]) < count else None


def leaves_a_device(backend: str, masks: Mapping[str, str], count: int) -> bool:
    """Whether the masks should leave at least one of `count` devices visible."""
    spec = spec_of(backend)
    for name, value in masks.items():
        entries = [entry.strip() for entry in value.split(",")]
        numbers = [int(entry) for entry in entries if entry.isascii() and entry.isdigit() and len(entry) < 10]
        if name in spec.count_masks:
            continue
        if hides_on_purpose(value) or len(set(entries)) < len(entries):
            return False
        if spec.masks_must_ascend and numbers != sorted(numbers):
            return False
        if spec.devices_are_cores:
            continue
        if not entries[0].startswith("GPU-") and by_index(entries[0], count) is None:
            return False
    return True
