"""Who has to wait for whom. Claims are served in the order made, which rules out deadlock and starvation."""

import getpass
import os
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_hwmatrix._model.inventory import Device, Inventory
from pytest_hwmatrix._model.masks import MANY, left_by_masks


@dataclass(frozen=True, kw_only=True)
class Claim:
    cards: tuple[str, ...]
    exclusive: bool
    #: How many claims may share one of its cards, itself included.
    limit: int | None = None
    #: For whoever has to wait.
    holder: str = ""


def describe_holder() -> str:
    """Every user of the host can read this, so it names no test: an id may hold a password."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"pid {os.getpid()} (user {user})"


def blockers(claim: Claim, earlier: Sequence[Claim]) -> list[int]:
    """The positions of the earlier claims, granted or not, that keep this one waiting."""
    found: set[int] = set()
    for card in claim.cards:
        sharing = [position for position, other in enumerate(earlier) if card in other.cards]
        limits = [1 if each.exclusive else each.limit for each in (claim, *(earlier[at] for at in sharing))]
        if any(limit is not None and len(sharing) >= limit for limit in limits):
            found.update(sharing)
    return sorted(found)


def card_key(inventory: Inventory, backend: str, device: Device) -> str:
    """The same in every run on this host, whatever its mask."""
    if inventory.evidence != "real":
        return f"simulated {backend}:{device.index}"
    if identity := device.uuid or device.pci_address:
        return key_of_identity(backend, identity)
    left = left_by_masks(backend, inventory.masks, MANY)
    return f"{backend}:{device.mask_name or (left[device.index] if device.index < len(left) else device.index)}"


def key_of_identity(backend: str, uuid_or_address: str) -> str:
    return f"{backend} {uuid_or_address.lower().removeprefix('gpu-')}"
