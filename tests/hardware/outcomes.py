"""How the recorders write an exception down."""

import os

from pytest_hwmatrix._model.backends import SIMULATION_VARIABLE
from pytest_hwmatrix._simulate.limits import limit_that_caused


def raised(error):
    """Return the outcome of a probe that has raised this error. One that is a limit of the simulation says so."""
    first_line = str(error).strip().partition("\n")[0]
    outcome = {"raises": type(error).__name__, "message": first_line[:200]}
    limit = limit_that_caused(error) if os.environ.get(SIMULATION_VARIABLE) else None
    if limit is not None:
        outcome["limit"] = limit
    return outcome
