"""Has every process that this one starts get the simulation, whatever environment it is given.

This runs at the start of each Python child, so it imports little.
"""

import contextlib
import functools
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytest_hwmatrix._model.variables import FOLDER_VARIABLE, FOLLOWED_VARIABLE, SHIM_VARIABLE

__tracebackhide__ = True
_variables: dict[str, str] = {}
#: Called with each `Popen` that has started.
listeners: list[Callable[["subprocess.Popen[Any]"], None]] = []


def pass_on() -> None:
    """The simulation that this process has now."""
    _variables.clear()
    _variables.update(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith("HWMATRIX_SIMULATED") or name == "USE_HUB_KERNELS"
    )
    _wrap_subprocess()


def stop_passing_on() -> None:
    _variables.clear()


def missing_from(environment: Mapping[str, str]) -> dict[str, str]:
    if FOLDER_VARIABLE not in _variables or environment.get(FOLLOWED_VARIABLE) == "":  # one of our own workers
        return {}
    missing = {name: value for name, value in _variables.items() if name not in environment}
    given = environment.get("PYTHONPATH", "")
    if _variables[FOLDER_VARIABLE] not in given.split(os.pathsep):
        missing["PYTHONPATH"] = os.pathsep.join(filter(None, [given, _variables[FOLDER_VARIABLE]]))
    stubs, given = os.path.dirname(_variables.get(SHIM_VARIABLE, "")), environment.get("LD_LIBRARY_PATH", "")
    if stubs and stubs not in given.split(os.pathsep):
        missing["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [stubs, given]))
    return missing


@contextlib.contextmanager
def in_own_environment() -> Iterator[None]:
    """For the ways to start a process that take no environment. The test may have cleared this one's."""
    missing = missing_from(os.environ)
    earlier = {name: os.environ.get(name) for name in missing}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@functools.cache
def _wrap_subprocess() -> None:
    """asyncio and the launchers use it too."""
    stock = subprocess.Popen.__init__

    @functools.wraps(stock)
    def start(process: Any, *args: Any, **options: Any) -> None:
        given = os.environ if options.get("env") is None else options["env"]
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        if missing := missing_from(environment):
            options["env"] = environment | missing
        stock(process, *args, **options)
        for listen in listeners:
            listen(process)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign,assignment]
    os.system = in_own_environment()(os.system)
