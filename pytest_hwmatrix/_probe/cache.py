"""Inventories on disk. Any trouble here costs a probe and nothing else."""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model.codec import decode, encode
from pytest_hwmatrix._model.files import locked, write_atomically
from pytest_hwmatrix._model.inventory import SCHEMA, Inventory

EXPIRY = 3600.0


class Detected(NamedTuple):
    inventory: Inventory
    #: It may be out of date.
    is_cached: bool = False


def read_or_probe(
    path: Path,
    probe: Callable[[], Inventory],
    *,
    timeout: float,
    refresh: bool = False,
    keep: Callable[[Inventory], bool] = lambda _: True,
) -> Detected:
    """One process probes at a time; those that waited for it then read its answer. They use only what they'd `keep`."""
    if not refresh and (inventory := read(path)) and keep(inventory):
        return Detected(inventory, is_cached=True)
    with locked(path.parent / "probe.lock", timeout):
        if not refresh and (inventory := read(path)) and keep(inventory):
            return Detected(inventory)
        inventory = probe()
        with contextlib.suppress(OSError):
            if keep(inventory):
                write_atomically(path, json.dumps(encode(inventory)))
            else:
                path.unlink(missing_ok=True)  # or an older, healthy answer would outlive this one
        return Detected(inventory)


def read(path: Path) -> Inventory | None:
    try:
        if not -1 < time.time() - path.stat().st_mtime < EXPIRY:
            return None
        inventory = decode(Inventory, json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError):
        return None
    return inventory if inventory.schema == SCHEMA and "cpu" in inventory.backends else None


def remove_expired(folder: Path) -> None:
    for path in folder.glob(f"inventory-{'[0-9a-f]' * 32}.json"):  # the folder may hold the user's recordings too
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > EXPIRY:
                path.unlink()


def links_since_boot(folder: Path, boot: str, now: set[str]) -> set[str]:
    """Adds those that are up `now`, and returns all."""
    path, seen = folder / f"links-{hashlib.sha256(boot.encode()).hexdigest()[:32]}.txt", set()
    with contextlib.suppress(OSError, UnicodeError):
        seen = set(path.read_text(encoding="utf-8").splitlines())
    if not now <= seen:
        with contextlib.suppress(OSError):
            write_atomically(path, "\n".join(sorted(seen | now)))
    return seen | now
