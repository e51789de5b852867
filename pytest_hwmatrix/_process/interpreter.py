"""Starting a fresh interpreter that inherits some sockets."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# The working directory leaves sys.path, so that a user's `select.py` or `json.py` can't stand in for ours.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "import pytest_hwmatrix._process.{0} as entry; entry.main(*sys.argv[2:])"
)


def start_interpreter(
    module: str,
    connections: Sequence[socket.socket],
    arguments: Sequence[str],
    environment: Mapping[str, str] | None = None,
    **streams: Any,
) -> "subprocess.Popen[bytes]":
    """Call `main(*handles, *arguments)` of a module of this package, out of reach of the terminal's Ctrl-C."""
    handles = [connection.fileno() for connection in connections]
    options: dict[str, Any]
    if sys.platform == "win32":
        for connection in connections:
            connection.set_inheritable(True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        options = {"pass_fds": handles, "start_new_session": True}
    command = [sys.executable, "-c", _BOOTSTRAP.format(module), _PACKAGE_PARENT, *map(str, handles), *arguments]
    return subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, **options, **streams)
