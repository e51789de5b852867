"""Environments for the processes that we start, and this one's place in a job of torchrun's."""

import contextlib
import os
from _socket import SO_REUSEADDR, SOL_SOCKET, SOMAXCONN
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._process.channel import Socket
from pytest_hwmatrix._system import LOOPBACK_INTERFACE

#: accelerate takes any of these as a sign that it should join a process group.
LAUNCHER_VARIABLES = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
#: torchrun always sets this.
_TORCHRUN_VARIABLE = "TORCHELASTIC_RUN_ID"
#: The id of the process that has claimed torchrun's variables as its own.
_CLAIM_VARIABLE = "HWMATRIX_TORCHRUN_PID"
_JOB_PREFIXES = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def quiet_environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the environment for a child that runs only our code, and loads at most one vendor's package."""
    return {
        **base,
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "PYTHONWARNINGS": "ignore",
        # These keep accelerate away from torch_xla, and TPU runtimes away from the cloud's metadata server.
        "USE_TORCH_XLA": "0",
        "TPU_SKIP_MDS_QUERY": "1",
    }


def rank_variables(rank: int, world_size: int, port: int) -> dict[str, str]:
    """Return what torchrun would set, with all traffic on loopback unless the user has chosen an interface."""
    variables = {
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_RANK": str(rank),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if LOOPBACK_INTERFACE is not None:
        configured = nccl_files() | dict(os.environ)
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if not configured.get(name):
                variables[name] = LOOPBACK_INTERFACE
    return variables


def nccl_files(root: Path = Path("/")) -> dict[str, str]:
    """Return the variables that NCCL's configuration files set. The environment overrides them."""
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    lines = []
    for path in (root / "etc/nccl.conf", Path(users_file)):
        with contextlib.suppress(OSError):
            lines += path.read_text(encoding="utf-8", errors="replace").splitlines()
    variables = {}
    for line in lines:
        name, _, value = line.partition("=")
        variables[name.strip()] = value.strip()
    return variables


def spare_port() -> int:
    """Return a free port, for code that makes its own group.

    Our own rendezvous is a file, so a race for the port can't hurt it.
    """
    with contextlib.closing(Socket()) as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def listen_on_loopback(port: int) -> int:
    """Listen on a port, and return the descriptor, which is the caller's to close. Raises `OSError`."""
    with contextlib.closing(Socket()) as listener:
        listener.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(SOMAXCONN)
        return int(listener.detach())


class Torchrun(NamedTuple):
    """This process's place in a job of torchrun's. Each field is named after its variable."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def claim_torchrun() -> Torchrun | None:
    """Return this process's place in torchrun's job, if it has one.

    The first process to ask claims the place. One that has merely inherited the variables from it gets None.
    """
    if _TORCHRUN_VARIABLE not in os.environ:
        return None
    own_pid = str(os.getpid())
    claimant = os.environ.setdefault(_CLAIM_VARIABLE, own_pid)
    if claimant != own_pid:
        return None
    try:
        return Torchrun(*(int(os.environ[name.upper()]) for name in Torchrun._fields))
    except (KeyError, ValueError):
        return None


def without_torchrun(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment without torchrun's variables, for a child that is not one of the job's ranks."""
    if _TORCHRUN_VARIABLE not in environment:
        return dict(environment)
    return {name: value for name, value in environment.items() if not name.startswith(_JOB_PREFIXES)}
