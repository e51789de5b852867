"""Has every process that this one starts get the simulation, whatever environment it is given.

This runs at the start of each Python child, so it imports little.
"""

import contextlib
import functools
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from os import environ  # a test may replace `os.environ`, but children still inherit this one
from typing import Any

from pytest_hwmatrix._model.variables import FOLDER_VARIABLE, FOLLOWED_VARIABLE, SHIM_VARIABLE
from pytest_hwmatrix._simulate.children import launchers
from pytest_hwmatrix._simulate.log import LOG

__tracebackhide__ = True
#: The simulation's variables, which every new process is to have.
_variables: dict[str, str] = {}


def pass_on() -> None:
    """From now on, give each new process the simulation that this one has at the moment."""
    _variables.clear()
    for name, value in environ.items():
        if name.startswith("HWMATRIX_SIMULATED") or name == "USE_HUB_KERNELS":
            _variables[name] = value
    LOG.backend = _variables.get("HWMATRIX_SIMULATED_DEVICES")  # importing its name would slow every start
    _wrap_process_starts()


@contextlib.contextmanager
def passing_on() -> Iterator[None]:
    """Do as `pass_on` does, until the block ends."""
    earlier = dict(_variables)
    earlier_backend = LOG.backend
    pass_on()
    try:
        yield
    finally:
        _variables.clear()
        _variables.update(earlier)
        LOG.backend = earlier_backend


def missing_from(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to set, so that a process with this environment is simulated."""
    is_our_own_worker = environment.get(FOLLOWED_VARIABLE) == ""
    if FOLDER_VARIABLE not in _variables or is_our_own_worker:
        return {}
    missing = {name: value for name, value in _variables.items() if name not in environment}
    folders = {
        "PYTHONPATH": _variables[FOLDER_VARIABLE],
        "LD_LIBRARY_PATH": os.path.dirname(_variables.get(SHIM_VARIABLE, "")),
    }
    for name, folder in folders.items():
        given = environment.get(name, "")
        if folder and folder not in given.split(os.pathsep):
            missing[name] = os.pathsep.join(filter(None, [folder, given]))
    return missing


@contextlib.contextmanager
def in_own_environment() -> Iterator[None]:
    """Complete this process's environment, which the test may have cleared, for a call that takes none."""
    missing = missing_from(environ)
    earlier = {name: environ.get(name) for name in missing}
    environ.update(missing)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                environ.pop(name, None)
            else:
                environ[name] = value


def _completed(given: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """Return the environment for a new process. As in `subprocess`, None stands for this process's own."""
    source = environ if given is None else given
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in source.items()}
    missing = missing_from(environment)
    return environment | missing if missing else given


@functools.cache
def _wrap_process_starts() -> None:
    """Wrap the calls through which asyncio, the launchers and the rest of `os.exec*` and `os.spawn*` go too."""
    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(process: Any, *args: Any, **options: Any) -> None:
        environment = _completed(options.get("env"))
        if environment is not None:
            options["env"] = environment
        original(process, *args, **options)
        launchers.note_start(process)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign,assignment]
    launchers.watch_failures()
    for name in ("system", "execv"):
        setattr(os, name, _OsFunction(in_own_environment()(getattr(os, name))))
    for name in ("execve", "posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            setattr(os, name, _OsFunction(_with_completed_environment(getattr(os, name))))


class _OsFunction:
    """Stands in for a built-in function of `os`. Like that, it is pickled by name and binds no `self` in a class."""

    __name__: str

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        functools.update_wrapper(self, wrapper)
        self.__module__ = "os"
        self._wrapper = wrapper

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._wrapper(*args, **options)

    def __reduce__(self) -> str:
        return self.__name__


def _with_completed_environment(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that is called like `os.execve`, so that its process gets the simulation."""

    @functools.wraps(original)
    def start(path: Any, argv: Any, env: Any, **options: Any) -> Any:
        return original(path, argv, _completed(env), **options)

    return start
