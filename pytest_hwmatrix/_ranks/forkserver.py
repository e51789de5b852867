"""Runs in the template: a process that imports heavy modules once, touches no device, and forks workers."""

import gc
import importlib
import os
import signal
import socket
import sys
import threading
import traceback
from typing import cast

from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process import exit_handlers
from pytest_hwmatrix._process.channel import Channel, Socket
from pytest_hwmatrix._process.supervisor import supervise
from pytest_hwmatrix._process.worker import flush_output

_PATH_LIMIT = 1 << 13


def serve(channel: Channel, modules: list[str]) -> None:
    if sys.platform != "linux":
        raise OSError("only Linux can fork a process that has imported torch")
    # Imports make little garbage, and forks that never scan the template's objects start faster and share more.
    gc.disable()
    with exit_handlers.noting_those_of_vendors():
        failure = _preload(modules)
    gc.freeze()
    gc.enable()
    channel.send(failure=failure)
    if failure is not None:
        return
    flush_output()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors then leave no zombies
    template = os.getpid()
    while True:
        channel.connection.settimeout(None)
        folder, descriptors, _, _ = socket.recv_fds(cast(socket.socket, channel.connection), _PATH_LIMIT, 2)
        if not folder:
            return
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                channel.connection.close()
                control, far_channel = (Socket(fileno=descriptor) for descriptor in descriptors)
                supervise(control, far_channel, os.fsdecode(folder), "fork", template)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        channel.send(forked=True)


def _preload(modules: list[str]) -> str | None:
    """Why this process can't be forked, if it can't."""
    for module in modules:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            return f"importing {module} raised {describe_error(error)}"
        if module == "torch":
            # A thread pool would not survive the fork, and a large operator would then hang in the rank.
            sys.modules["torch"].set_num_threads(1)
    if "torch" in sys.modules:
        from pytest_hwmatrix._torch.devices import started_runtime

        if runtime := started_runtime():
            return f"an import started the {runtime} runtime"
    if threading.active_count() > 1:
        return "an import started a thread"
    if "torch" in sys.modules and _forks_are_spoilt():
        return "an import asked a device's runtime about its devices, which a fork does not survive"
    return None


def _forks_are_spoilt() -> bool:
    from pytest_hwmatrix._torch.devices import spoilt_runtime

    if sys.platform != "linux":
        raise OSError("only Linux has a template")
    if (pid := os.fork()) == 0:
        status = 1
        try:
            status = int(spoilt_runtime() is not None)
        finally:
            os._exit(status)
    return os.waitpid(pid, 0)[1] != 0
