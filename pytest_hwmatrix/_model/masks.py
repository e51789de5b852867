"""Variables that hide devices."""

import re
from collections.abc import Mapping, Sequence

from pytest_hwmatrix._model.backends import spec_of

_LEADING_INTEGER = re.compile(r"\s*([+-]?[0-9]{1,9})")


def masks_in_force(backend: str, environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in spec_of(backend).masks if name in environment}


def describe_masks(masks: Mapping[str, str]) -> str:
    return ", ".join(f'{name}="{value}"' for name, value in masks.items())


def hides_on_purpose(value: str) -> bool:
    """The two spellings with which people switch devices off."""
    return value.strip() in ("", "-1")


def cuda_visible(mask: str | None, uuids: Sequence[str | None]) -> list[int | None]:
    """The cards that a CUDA_VISIBLE_DEVICES value leaves, by the rules of torch's parser.

    An entry is a position in `uuids`, or None for a MIG slice. For a mask of indices only the
    length can be trusted, because CUDA's numbering need not be NVML's.
    """
    if mask is None:
        return list(range(len(uuids)))
    entries = mask.split(",")
    if entries[0].startswith("MIG-"):
        return [None for entry in entries if entry.startswith("MIG-")]
    visible: list[int | None] = []
    for entry in entries:
        position = _by_uuid(entry, uuids) if mask.startswith("GPU-") else _by_index(entry, len(uuids))
        if position is None:
            break
        if position in visible:
            return []
        visible.append(position)
    return visible


def _by_index(entry: str, count: int) -> int | None:
    match = _LEADING_INTEGER.match(entry)
    return int(match[1]) if match and 0 <= int(match[1]) < count else None


def _by_uuid(entry: str, uuids: Sequence[str | None]) -> int | None:
    if not entry.startswith("GPU-"):
        return None
    matches = [position for position, uuid in enumerate(uuids) if uuid and uuid.startswith(entry)]
    # A lost card can't tell its UUID, so a name that nobody answers to may well be its name.
    matches = matches or [position for position, uuid in enumerate(uuids) if uuid is None]
    return matches[0] if len(matches) == 1 else None


def leaves_a_device(backend: str, masks: Mapping[str, str], count: int) -> bool:
    """Whether the masks should leave at least one of `count` devices visible."""
    for name, value in masks.items():
        entries = [entry.strip() for entry in value.split(",")]
        numbers = [int(entry) for entry in entries if entry.isascii() and entry.isdigit() and len(entry) < 10]
        if name == "NEURON_RT_NUM_CORES":
            continue  # a count, where 0 means all
        if hides_on_purpose(value) or len(set(entries)) < len(entries):
            return False
        if name == "ASCEND_RT_VISIBLE_DEVICES" and numbers != sorted(numbers):
            return False
        if name == "ONEAPI_DEVICE_SELECTOR" or spec_of(backend).devices_are_cores:
            continue
        if not entries[0].startswith("GPU-") and _by_index(entries[0], count) is None:
            return False
    return True
