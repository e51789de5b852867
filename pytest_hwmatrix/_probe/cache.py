"""Inventories on disk. Any trouble here costs a probe and nothing else."""

import contextlib
import json
import time
from collections.abc import Callable
from pathlib import Path

from pytest_hwmatrix._model.codec import decode, encode
from pytest_hwmatrix._model.files import locked, write_atomically
from pytest_hwmatrix._model.inventory import SCHEMA, Inventory

EXPIRY = 3600.0


def read_or_probe(
    path: Path,
    probe: Callable[[], Inventory],
    *,
    timeout: float,
    refresh: bool = False,
    keep: Callable[[Inventory], bool] = lambda _: True,
) -> Inventory:
    """One process probes at a time; those that waited for it then read its answer."""
    if not refresh and (inventory := read(path)):
        return inventory
    with locked(path.parent / "probe.lock", timeout):
        if not refresh and (inventory := read(path)):
            return inventory
        inventory = probe()
        with contextlib.suppress(OSError):
            if keep(inventory):
                write_atomically(path, json.dumps(encode(inventory)))
            else:
                path.unlink(missing_ok=True)  # or an older, healthy answer would outlive this one
        return inventory


def read(path: Path) -> Inventory | None:
    try:
        if not -1 < time.time() - path.stat().st_mtime < EXPIRY:
            return None
        inventory = decode(Inventory, json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError):
        return None
    return inventory if inventory.schema == SCHEMA and "cpu" in inventory.backends else None


def remove_expired(folder: Path) -> None:
    for path in folder.glob("inventory-*.json"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > EXPIRY:
                path.unlink()
