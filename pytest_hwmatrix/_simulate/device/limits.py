"""The error for what the simulation can't do."""

from collections.abc import Callable
from typing import Any, NoReturn

from pytest_hwmatrix._model.simulation import LIMIT


class SimulationLimitError(NotImplementedError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what}: {LIMIT}")


def refusing(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise SimulationLimitError(what)

    return refuse
