"""The pytest sessions of this process, innermost last, for the functions that take no pytest object."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.gate import Gate

sessions: "list[Gate]" = []
