"""Our options as pytest flags and ini settings, and what has to be done as soon as they are known."""

import argparse
import contextlib
import itertools
import os
import re
import shlex
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import cast

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.errors import IncompatibleError, InputError
from pytest_hwmatrix._names import REPORT_FORMATS
from pytest_hwmatrix._settings import OPTIONS, Settings, output_paths, report_paths, resolve
from pytest_hwmatrix._stash import STALE_REPORTS_HANDLED

_SIMULATING = pytest.StashKey[bool]()
_PATH_FLAGS = ("--hw-report", "--hw-plan", "--hw-simulate", "--hw-cache-dir", "--hw-lock-dir", "--hw-known")
_NAMES_A_REPORT = re.compile(r"--hw-report=|(-o|--override-ini=)?hw_report=")
#: With these, pytest writes no report at all.
_QUESTIONS = {"--help", "-h", "--version", "-V", "--markers", "--cache-show"}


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
    ini = {option.ini: _compat.ini_of_any_type(config, option.ini) for option in OPTIONS}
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
    if flags.hw_simulate or os.environ.get("HWMATRIX_SIMULATE") or _compat.ini_of_any_type(config, "hw_simulate"):
        start_simulation(config, read_settings(config, flags))


def start_simulation(config: pytest.Config, settings: Settings) -> None:
    if settings.simulate is None or _SIMULATING in config.stash:
        return
    from pytest_hwmatrix._compat import say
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


def named_reports(config: pytest.Config) -> set[Path]:
    """The reports that the command line itself names. A setting or a variable also holds for mistyped commands."""
    arguments = _with_argument_files(config)
    names: list[str] = []
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        if argument == "--hw-report":
            names += output_paths(following)
        elif (option := _NAMES_A_REPORT.match(argument)) is not None:
            names += output_paths(argument[option.end() :])
    return {report_path(config, name) for name in names}


def _with_argument_files(config: pytest.Config) -> list[str]:
    """The command line, with the lines of each @file in its place."""
    arguments = []
    for argument in map(str, config.invocation_params.args):
        if not argument.startswith("@"):
            arguments.append(argument)
            continue
        with contextlib.suppress(OSError):  # pytest says that it can't be read
            arguments += os.fsdecode((config.invocation_params.dir / argument[1:]).read_bytes()).splitlines()
    return arguments


def discard_old_reports(config: pytest.Config, flags: argparse.Namespace) -> None:
    """Removes the reports that the command line names, so that they can't stand for a run that fails to start."""
    if STALE_REPORTS_HANDLED in config.stash:
        return
    config.stash[STALE_REPORTS_HANDLED] = True
    is_other_rank = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
    names = names_of_reports(config, flags)
    if not names or is_other_rank or "PYTEST_XDIST_WORKER" in os.environ:
        return
    if not _QUESTIONS.isdisjoint(_flags(_all_arguments(config))):
        return
    from pytest_hwmatrix._model.files import is_live_report

    for path in named_reports(config) & {report_path(config, name) for name in names}:
        if path.suffix.lower() in REPORT_FORMATS and not is_live_report(path):
            with contextlib.suppress(OSError):
                _remove(path)


def discard_if_parsing_fails(pluginmanager: pytest.PytestPluginManager) -> None:
    """pytest then calls no further hook, and has no flags to give us."""
    config = cast(pytest.Config, pluginmanager.get_plugin("pytestconfig"))

    def discard_unless_done() -> None:
        if STALE_REPORTS_HANDLED not in config.stash:
            parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            parser.add_argument("--hw-report", action="append", nargs="?", const="")
            discard_old_reports(config, parser.parse_known_args(_all_arguments(config))[0])

    config.add_cleanup(discard_unless_done)


def _all_arguments(config: pytest.Config) -> list[str]:
    standing = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    return [*standing, *_with_argument_files(config)]


def _flags(arguments: Sequence[object]) -> set[str]:
    return {str(argument).partition("=")[0] for argument in arguments}


def _remove(path: Path) -> None:
    """A file that is not ours to replace stays, and is refused later with the reason."""
    from pytest_hwmatrix._output.kinds import may_replace

    report = path.resolve()
    if not (report.is_file() and os.access(report, os.W_OK) and may_replace(path, "run")):
        return
    os.umask(umask := os.umask(0o077))
    if stat.S_IMODE(report.stat().st_mode) == 0o666 & ~umask:
        report.unlink()
    else:
        report.write_bytes(b"")  # so that the new report gets the mode that somebody has chosen
    if may_replace(journal := Path(f"{report}.journal"), "journal"):
        journal.unlink()
