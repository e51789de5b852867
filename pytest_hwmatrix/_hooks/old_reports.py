"""Removes an earlier run's reports at the very start, so that they can't stand for a run that fails to start.

Every pytest run loads this module, so it imports the rest only if a report is named.
"""

import argparse
import contextlib
import itertools
import os
import re
import shlex
import stat
from pathlib import Path
from typing import cast

import pytest

from pytest_hwmatrix._hooks.options import names_of_reports, report_path
from pytest_hwmatrix._names import REPORT_FORMATS
from pytest_hwmatrix._settings import output_paths
from pytest_hwmatrix._stash import STALE_REPORTS_HANDLED

_NAMES_A_REPORT = re.compile(r"--hw-report=|(-o|--override-ini=)?hw_report=")
#: With these, pytest only answers a question, and writes no report at all.
_QUESTIONS = {"--help", "-h", "--version", "-V", "--markers", "--cache-show"}


def discard(config: pytest.Config, flags: argparse.Namespace) -> None:
    """Remove the reports that the command line names. Only the first call does anything."""
    if STALE_REPORTS_HANDLED in config.stash:
        return
    config.stash[STALE_REPORTS_HANDLED] = True
    names = names_of_reports(config, flags)
    if not names or _is_another_process_in_charge() or _only_asks_a_question(config):
        return
    from pytest_hwmatrix._model.files import is_live_report

    to_be_written = {report_path(config, name) for name in names}
    for path in named_reports(config) & to_be_written:
        if path.suffix.lower() in REPORT_FORMATS and not is_live_report(path):
            with contextlib.suppress(OSError):  # the reporter says why it can't be written
                _remove(path)


def discard_if_parsing_fails(pluginmanager: pytest.PytestPluginManager) -> None:
    """Discard the reports also if pytest rejects its arguments. It then calls no hook, and has no flags to give us."""
    config = cast(pytest.Config, pluginmanager.get_plugin("pytestconfig"))

    def discard_unless_done() -> None:
        if STALE_REPORTS_HANDLED in config.stash:
            return
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--hw-report", action="append", nargs="?", const="")
        flags, _ = parser.parse_known_args(_all_arguments(config))
        discard(config, flags)

    config.add_cleanup(discard_unless_done)


def named_reports(config: pytest.Config) -> set[Path]:
    """Return the reports that the command line itself names.

    Those of an ini setting or a variable are left out, since they would also hold for a mistyped command.
    """
    arguments = _command_line(config)
    names: list[str] = []
    for argument, following in itertools.zip_longest(arguments, arguments[1:], fillvalue=""):
        option = _NAMES_A_REPORT.match(argument)
        if option is not None:
            names += output_paths(argument[option.end() :])
        elif argument == "--hw-report":
            names += output_paths(following)
    return {report_path(config, name) for name in names}


def _is_another_process_in_charge() -> bool:
    """Tell whether the reports are written by xdist's controller, or by rank 0 of this torchrun job."""
    is_other_rank = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
    return is_other_rank or "PYTEST_XDIST_WORKER" in os.environ


def _only_asks_a_question(config: pytest.Config) -> bool:
    flags = {str(argument).partition("=")[0] for argument in _all_arguments(config)}
    return not _QUESTIONS.isdisjoint(flags)


def _command_line(config: pytest.Config) -> list[str]:
    """Return the command line, with the lines of each @file in its place."""
    arguments = []
    for argument in map(str, config.invocation_params.args):
        if not argument.startswith("@"):
            arguments.append(argument)
            continue
        file = config.invocation_params.dir / argument[1:]
        with contextlib.suppress(OSError):  # pytest says that it can't be read
            arguments += os.fsdecode(file.read_bytes()).splitlines()
    return arguments


def _all_arguments(config: pytest.Config) -> list[str]:
    standing = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    return [*standing, *_command_line(config)]


def _remove(path: Path) -> None:
    """Remove a report and its journal. A file that is not ours to replace stays, and is rejected later."""
    from pytest_hwmatrix._output.kinds import may_replace

    report = path.resolve()
    if not (report.is_file() and os.access(report, os.W_OK) and may_replace(path, "run")):
        return
    if stat.S_IMODE(report.stat().st_mode) == _default_mode():
        report.unlink()
    else:
        report.write_bytes(b"")  # so that the new report gets the mode that somebody has chosen
    journal = Path(f"{report}.journal")
    if may_replace(journal, "journal"):
        journal.unlink()


def _default_mode() -> int:
    """Return the mode of a new file. The umask can only be read by setting it."""
    umask = os.umask(0o077)
    os.umask(umask)
    return 0o666 & ~umask
