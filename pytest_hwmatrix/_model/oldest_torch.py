"""The oldest torch that we support. The extra in pyproject.toml and the README name it too."""

import re

from pytest_hwmatrix._model.inventory import Inventory

# Before it, torch can't abort NCCL's groups together, or gives each pair of ranks a communicator of its own.
OLDEST_TORCH = "2.8"


def age_warning(inventory: Inventory) -> str | None:
    version = inventory.versions.get("torch") or ""
    found, oldest = ([int(part) for part in re.findall(r"[0-9]{1,9}", text)[:2]] for text in (version, OLDEST_TORCH))
    if not found or found >= oldest:
        return None
    return f"torch {version} is older than {OLDEST_TORCH}, the oldest that is supported: distributed tests may not work"
