"""Starting a fresh interpreter that is given some sockets."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_hwmatrix._process.channel import Socket
from pytest_hwmatrix._system import start_python

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The working directory leaves sys.path, so that a user's `select.py` or `json.py` can't stand in for ours.
_BOOTSTRAP = "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; import {0}; {0}.main(*sys.argv[2:])"


def interpreter_flags() -> list[str]:
    """This process's -W, -X, -b, -O and the like, by the private function that multiprocessing uses."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # It knows only some of the -X options.
    return flags + [f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()]


def start_interpreter(
    module: str,
    connections: Sequence[Socket],
    arguments: Sequence[str],
    environment: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
    **streams: Any,
) -> "subprocess.Popen[bytes]":
    """Call `main(*descriptors, *arguments)` of a module of this package. The descriptors are for `given_socket`."""
    descriptors = [str(connection.fileno()) for connection in connections]
    command = [*flags, "-c", _BOOTSTRAP.format(module), _PACKAGE_PARENT, *descriptors, *arguments]
    return start_python(command, connections, environment, **streams)
