"""Our options as pytest flags and ini settings."""

import argparse
import contextlib
import os
from collections.abc import Callable, Collection, Iterator

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._model.errors import IncompatibleError, InputError
from pytest_hwmatrix._settings import OPTIONS, Settings, resolve

_SIMULATING = pytest.StashKey[bool]()
_PATH_FLAGS = ("--hw-report", "--hw-plan", "--hw-simulate", "--hw-cache-dir", "--hw-lock-dir", "--hw-known")


def add_options(parser: pytest.Parser) -> None:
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
    try:
        yield
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def read_settings(config: pytest.Config, flags: argparse.Namespace) -> Settings:
    ini = {option.ini: compat.ini_of_any_type(config, option.ini) for option in OPTIONS}
    with usage_errors():
        return resolve(vars(flags), os.environ, ini, str(config.inipath.parent if config.inipath else config.rootpath))


def check_names(settings: Settings, on_this_machine: Callable[[], Collection[str]]) -> None:
    """Looks at the machine only for a backend that is not listed anywhere, since a suite may use no marker."""
    from pytest_hwmatrix._model.backends import BACKENDS, check_name

    backends = [*settings.backends, *filter(None, [settings.default_backend])]
    named = [*backends, *(line.split()[0].lower() for line in settings.tolerances)]
    listed = {*BACKENDS, *settings.extra_backends, "*"}
    known = settings.extra_backends if listed.issuperset(named) else on_this_machine()
    for name in backends:
        check_name(name, known)
    if settings.tolerances:
        from pytest_hwmatrix._select.numerics import parse_tolerances

        parse_tolerances(settings.tolerances, known)


def start_simulation_early(config: pytest.Config) -> None:
    flags = config.known_args_namespace
    if flags.hw_simulate or os.environ.get("HWMATRIX_SIMULATE") or compat.ini_of_any_type(config, "hw_simulate"):
        start_simulation(config, read_settings(config, flags))


def start_simulation(config: pytest.Config, settings: Settings) -> None:
    if settings.simulate is None or _SIMULATING in config.stash:
        return
    from pytest_hwmatrix._hooks.progress import say
    from pytest_hwmatrix._simulate.activate import activated

    if settings.plan is not None:
        raise pytest.UsageError("--hw-plan runs no test and --hw-simulate runs them all. Give only one of the two.")
    config.stash[_SIMULATING] = True
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    with usage_errors():
        stack.enter_context(activated(settings, config.invocation_params.dir, lambda text: say(config, text)))


def refuse_lost_ini(config: pytest.Config) -> None:
    """pytest looks for its ini file before it knows our options, and takes an existing path for a test path."""
    args = list(config.invocation_params.args)
    spaced = [at for at, arg in enumerate(args[:-1]) if arg in _PATH_FLAGS]
    if not spaced:
        return
    flag, path = args[spaced[0] : spaced[0] + 2]
    try:
        intended = compat.ini_file_for(config, list(config.option.file_or_dir))
    except IncompatibleError as error:
        finding = f"To tell whether pytest took {path} for a test path, {error}"
    else:
        if intended in (None, config.inipath):
            return
        finding = f"pytest took {path} for a test path, and so did not read {intended}."
    raise pytest.UsageError(f"{finding} Write {flag}={path}, with '='.")
