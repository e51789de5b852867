"""The oldest torch that we support. The extra in pyproject.toml and the README name it too."""

import re

from pytest_hwmatrix._model.inventory import Inventory

# Before it, torch can't abort NCCL's groups together, or gives each pair of ranks a communicator of its own.
OLDEST_TORCH = "2.8"
# 2.10 can't swap two storages' memory, which resizing one, and so FSDP, needs. 2.11 has not been tried.
OLDEST_TO_SIMULATE = "2.12"
# The first whose storages can refuse a read, which is how an unfinished copy to the host shows.
OLDEST_FOR_THE_SHIM = "2.13"


def is_older(version: str, than: str) -> bool:
    """By major and minor, so that a release's previews count as that release. An unknown version is not older."""
    found, oldest = ([int(part) for part in re.findall(r"[0-9]{1,9}", text)[:2]] for text in (version, than))
    return bool(found) and found < oldest


def age_warning(inventory: Inventory) -> str | None:
    version = inventory.versions.get("torch") or ""
    if not is_older(version, OLDEST_TORCH):
        return None
    return f"torch {version} is older than {OLDEST_TORCH}, the oldest that is supported: distributed tests may not work"
