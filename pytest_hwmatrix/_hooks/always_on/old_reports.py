"""Removes an earlier run's reports first of all, so that they can't stand for a run that fails to start."""

import argparse
import contextlib
import os
import shlex
from typing import cast

import pytest

from pytest_hwmatrix._hooks import compat
from pytest_hwmatrix._hooks.stash import OLD_REPORTS_HANDLED
from pytest_hwmatrix._model.files import is_live_report
from pytest_hwmatrix._settings import report_paths
from pytest_hwmatrix._vocabulary import REPORT_FORMATS

_QUESTIONS = ("help", "version", "markers", "cacheshow")


def discard(config: pytest.Config, flags: argparse.Namespace) -> None:
    if OLD_REPORTS_HANDLED in config.stash:
        return
    config.stash[OLD_REPORTS_HANDLED] = True
    is_other_rank = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("RANK") != "0"
    if is_other_rank or "PYTEST_XDIST_WORKER" in os.environ or any(getattr(flags, name, None) for name in _QUESTIONS):
        return
    for name in report_paths(vars(flags), os.environ, compat.ini_of_any_type(config, "hw_report")):
        path = os.path.realpath(config.invocation_params.dir / os.path.expanduser(name))
        # A path that can't be a report is refused later, with the reason.
        if (
            name.lower().endswith(REPORT_FORMATS)
            and os.path.isfile(path)
            and os.access(path, os.W_OK)
            and not is_live_report(path)
        ):
            for each in (path, f"{path}.journal"):
                with contextlib.suppress(OSError):
                    os.unlink(each)


def discard_if_parsing_fails(pluginmanager: pytest.PytestPluginManager) -> None:
    """pytest then calls no further hook, and has no flags to give us."""
    config = cast(pytest.Config, pluginmanager.get_plugin("pytestconfig"))

    def discard_unless_done() -> None:
        if OLD_REPORTS_HANDLED not in config.stash:
            parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            parser.add_argument("--hw-report", action="append", nargs="?", const="")
            given = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
            discard(config, parser.parse_known_args([*given, *map(str, config.invocation_params.args)])[0])

    config.add_cleanup(discard_unless_done)
