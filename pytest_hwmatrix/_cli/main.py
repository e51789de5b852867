"""Runs a command. Its exit status is 0 if all is fine, 1 if a check has failed, and 2 for bad usage or input."""

import io
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pytest_hwmatrix._cli import machine, reports
from pytest_hwmatrix._cli.arguments import build_parser
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._settings import Settings, from_environment
from pytest_hwmatrix._simulate.activate import activated

_COMMANDS = {
    "show": machine.show,
    "smoke": machine.smoke,
    "doctor": machine.doctor,
    "machines": machine.machines,
    "merge": reports.merge,
    "diff": reports.diff,
    "known": reports.known,
}
_SEE_THE_SIMULATION = ("show", "smoke", "doctor")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `hwmatrix` command, and return its exit status."""
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(options, from_environment())
        sys.stdout.flush()
        return status
    except InputError as error:
        _say(printable(str(error)))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(options: Namespace, settings: Settings) -> int:
    command = _COMMANDS[options.command]
    if settings.simulate is not None and options.command in _SEE_THE_SIMULATION:
        with activated(settings, Path.cwd(), _say):
            return command(options, settings)
    return command(options, settings)


def _say(text: str) -> None:
    print(f"hwmatrix: {text}", file=sys.stderr)
