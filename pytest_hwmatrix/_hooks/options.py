"""Our options as pytest flags and ini settings, and what has to be done as soon as they are known.

Every pytest run loads this module, so it imports the rest only if an option is given.
"""

import argparse
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.errors import IncompatibleError, InputError
from pytest_hwmatrix._settings import OPTIONS, Settings, report_paths, resolve

_SIMULATING = pytest.StashKey[bool]()
_PATH_FLAGS = ("--hw-report", "--hw-plan", "--hw-simulate", "--hw-cache-dir", "--hw-lock-dir", "--hw-known")


def add_options(parser: pytest.Parser) -> None:
    """Tell pytest of each option, as an ini setting and as a flag."""
    group = parser.getgroup("hwmatrix", "hardware matrix")
    for option in OPTIONS:
        parser.addini(option.ini, option.help, type="string", default=None)
        if option.ini_only:
            continue
        if option.metavar is None:
            group.addoption(option.flag, dest=option.ini, action="store_const", const="true", help=option.help)
        else:
            action = "append" if option.repeats else "store"
            group.addoption(option.flag, dest=option.ini, action=action, metavar=option.metavar, help=option.help)


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Turn an `InputError` into pytest's usage error, which is shown without a traceback."""
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def read_settings(config: pytest.Config, flags: argparse.Namespace) -> Settings:
    """Return the run's settings, from its flags, its environment and its ini file."""
    ini = {option.ini: _compat.ini_of_any_type(config, option.ini) for option in OPTIONS}
    ini_folder = config.inipath.parent if config.inipath else config.rootpath
    with usage_errors():
        return resolve(vars(flags), os.environ, ini, str(ini_folder))


def check_names(settings: Settings, on_this_machine: Callable[[], Collection[str]]) -> None:
    """Raise `InputError` if an option names a backend that does not exist.

    This looks at the machine only for a name that is not listed anywhere, since the suite may use no marker.
    """
    backends = list(settings.backends)
    if settings.default_backend:
        backends.append(settings.default_backend)
    if not backends and not settings.tolerances:
        return
    from pytest_hwmatrix._model.backends import BACKENDS, check_name

    in_tolerances = [line.split()[0].lower() for line in settings.tolerances]
    listed = {*BACKENDS, *settings.extra_backends, "*"}
    are_all_listed = listed.issuperset([*backends, *in_tolerances])
    known = settings.extra_backends if are_all_listed else on_this_machine()
    for name in backends:
        check_name(name, known)
    if settings.tolerances:
        from pytest_hwmatrix._select.numerics import parse_tolerances

        parse_tolerances(settings.tolerances, known)


def start_simulation_early(config: pytest.Config) -> None:
    """Start the simulation, if one is asked for, before any conftest file can import torch."""
    flags = config.known_args_namespace
    if flags.hw_simulate or os.environ.get("HWMATRIX_SIMULATE") or _compat.ini_of_any_type(config, "hw_simulate"):
        start_simulation(config, read_settings(config, flags))


def start_simulation(config: pytest.Config, settings: Settings) -> None:
    """Start the simulation for the rest of the run, unless there is none or it has been started."""
    if settings.simulate is None or _SIMULATING in config.stash:
        return
    from pytest_hwmatrix._simulate.activate import activated

    if settings.plan is not None:
        raise pytest.UsageError("--hw-plan runs no test and --hw-simulate runs them all. Give only one of the two.")
    config.stash[_SIMULATING] = True
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    say = functools.partial(_compat.say, config)
    with usage_errors():
        stack.enter_context(activated(settings, config.invocation_params.dir, say))


def reject_lost_ini(config: pytest.Config) -> None:
    """Raise a usage error if an option such as `--hw-report PATH` has made pytest miss the ini file.

    pytest looks for that file before it knows our options, and takes an existing path for a test path.
    """
    pairs = itertools.pairwise(config.invocation_params.args)
    spaced = [(flag, path) for flag, path in pairs if flag in _PATH_FLAGS]
    if not spaced:
        return
    flag, path = spaced[0]
    try:
        intended = _compat.ini_file_for(config, list(config.option.file_or_dir))
    except IncompatibleError as error:
        finding = f"To tell whether pytest took {path} for a test path, {error}"
    else:
        if intended in (None, config.inipath):
            return
        finding = f"pytest took {path} for a test path, and so did not read {intended}."
    raise pytest.UsageError(f"{finding} Write {flag}={path}, with '='.")


def report_path(config: pytest.Config, name: str) -> Path:
    return config.invocation_params.dir / os.path.expanduser(name)


def names_of_reports(config: pytest.Config, flags: argparse.Namespace) -> tuple[str, ...]:
    """Read the one setting that is needed even if the others are bad."""
    return report_paths(vars(flags), os.environ, _compat.ini_of_any_type(config, "hw_report"))
