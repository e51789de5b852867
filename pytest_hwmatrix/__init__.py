"""Run one PyTorch test suite on unlike hardware, and know what ran where.

PYTEST_DONT_REWRITE, since ranks import this package before they start pytest.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pytest_hwmatrix._api import current_device, detect

if TYPE_CHECKING:
    from pytest_hwmatrix._model.inventory import Backend, Card, Device, Inventory, Link, Rank

__all__ = ["Backend", "Card", "Device", "Inventory", "Link", "Rank", "current_device", "detect"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._model.inventory"), name)
