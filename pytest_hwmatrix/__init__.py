"""Run one PyTorch test suite on unlike hardware, and know what ran where.

PYTEST_DONT_REWRITE, since ranks import this package before they start pytest.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.gate import EarlySession, Gate
    from pytest_hwmatrix._model.inventory import Backend, Card, Device, Inventory, Link
    from pytest_hwmatrix._model.rank import Rank

__all__ = ["Backend", "Card", "Device", "Inventory", "Link", "Rank", "current_device", "detect"]

#: The pytest sessions of this process, innermost last, since these functions take no pytest object.
_sessions: "list[Gate | EarlySession]" = []


def detect(refresh: bool = False) -> "Inventory":
    """This machine's backends, devices and links, from the cache unless `refresh` is true.

    The probe runs in child processes, so this imports no torch. The `HWMATRIX_*` variables apply, and in
    pytest its flags and ini settings too.
    """
    if _sessions:
        return _sessions[-1].detect(refresh)
    from pytest_hwmatrix._probe import detect
    from pytest_hwmatrix._settings import from_environment

    return detect.detect(from_environment(), refresh=refresh)


def current_device() -> str:
    """The running test's device, such as "cuda:0". For `unittest.TestCase`, which can't take `hw_device`."""
    __tracebackhide__ = True
    if not _sessions or _sessions[-1].item is None:
        raise RuntimeError(
            "current_device() needs a running pytest test; call it in a test or its setUp, not on import."
        )
    return _sessions[-1].engine().running_case("current_device()").device


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}._model.{'rank' if name == 'Rank' else 'inventory'}"), name)
