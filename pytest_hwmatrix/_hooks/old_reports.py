"""Removes an earlier run's reports first of all, so that they can't stand for a run that fails to start."""

import argparse
import contextlib
import os
import shlex
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.stash import OLD_REPORTS_HANDLED
from pytest_hwmatrix._model.files import is_live_report
from pytest_hwmatrix._settings import report_paths
from pytest_hwmatrix._vocabulary import REPORT_FORMATS

#: With these, pytest writes no report at all.
_QUESTIONS = {"--help", "-h", "--version", "-V", "--markers", "--cache-show"}
_RUN_NOTHING = {
    *("--collect-only", "--collectonly", "--co", "--setup-only", "--setuponly", "--setup-plan", "--setupplan"),
    *("--fixtures", "--funcargs", "--fixtures-per-test", "--hw-plan"),
}


def keeps_earlier_reports(config: pytest.Config) -> bool:
    """Whether this runs no test, and has its report's path only from a setting that is meant for real runs."""
    is_plan = os.environ.get("HWMATRIX_PLAN") or compat.ini_of_any_type(config, "hw_plan")
    runs_nothing = is_plan or not _RUN_NOTHING.isdisjoint(_flags(_all_arguments(config)))
    return bool(runs_nothing) and "--hw-report" not in _flags(config.invocation_params.args)


def discard(config: pytest.Config, flags: argparse.Namespace) -> None:
    if OLD_REPORTS_HANDLED in config.stash:
        return
    config.stash[OLD_REPORTS_HANDLED] = True
    is_other_rank = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
    names = report_paths(vars(flags), os.environ, compat.ini_of_any_type(config, "hw_report"))
    if not names or is_other_rank or "PYTEST_XDIST_WORKER" in os.environ:
        return
    if keeps_earlier_reports(config) or not _QUESTIONS.isdisjoint(_flags(_all_arguments(config))):
        return
    for name in names:
        path = config.invocation_params.dir / os.path.expanduser(name)
        if name.lower().endswith(REPORT_FORMATS) and not is_live_report(path):
            with contextlib.suppress(OSError):
                _remove(path)


def discard_if_parsing_fails(pluginmanager: pytest.PytestPluginManager) -> None:
    """pytest then calls no further hook, and has no flags to give us."""
    config = cast(pytest.Config, pluginmanager.get_plugin("pytestconfig"))

    def discard_unless_done() -> None:
        if OLD_REPORTS_HANDLED not in config.stash:
            parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            parser.add_argument("--hw-report", action="append", nargs="?", const="")
            discard(config, parser.parse_known_args(_all_arguments(config))[0])

    config.add_cleanup(discard_unless_done)


def _all_arguments(config: pytest.Config) -> list[str]:
    standing = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    return [*standing, *map(str, config.invocation_params.args)]


def _flags(arguments: Sequence[object]) -> set[str]:
    return {str(argument).partition("=")[0] for argument in arguments}


def _remove(path: Path) -> None:
    """A file that is not ours to replace stays, and is refused later with the reason."""
    from pytest_hwmatrix._report.kinds import may_replace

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
