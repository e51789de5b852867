"""Starting a fresh interpreter that inherits some sockets."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pytest_hwmatrix._process.channel import Socket, set_inheritable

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
    """Call `main(*handles, *arguments)` of a module of this package, out of reach of the terminal's Ctrl-C."""
    handles = [connection.fileno() for connection in connections]
    options: dict[str, Any]
    if sys.platform == "win32":
        for connection in connections:
            set_inheritable(connection, True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        options = {"pass_fds": handles, "start_new_session": True}
    command = [sys.executable, *flags, "-c", _BOOTSTRAP.format(module), _PACKAGE_PARENT, *map(str, handles), *arguments]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **options, **streams)
