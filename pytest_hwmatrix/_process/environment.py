"""Environments for the processes that we start, and this one's place in a job of torchrun's."""

import contextlib
import os
from _socket import SO_REUSEADDR, SOL_SOCKET, SOMAXCONN
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_hwmatrix._process.channel import Socket
from pytest_hwmatrix._system import LOOPBACK_INTERFACE

if TYPE_CHECKING:
    pass

#: accelerate takes any of these as a sign that it should join a process group.
LAUNCHER_VARIABLES = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_MARK = "TORCHELASTIC_RUN_ID"
_OWNER = "HWMATRIX_TORCHRUN_PID"


def quiet_environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """For children that run only our code, and load at most one vendor's package by name."""
    return {
        **base,
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "PYTHONWARNINGS": "ignore",
        # These keep accelerate away from torch_xla, and TPU runtimes away from the cloud's metadata server.
        "USE_TORCH_XLA": "0",
        "TPU_SKIP_MDS_QUERY": "1",
    }


def rank_variables(rank: int, world_size: int, port: int) -> dict[str, str]:
    """What torchrun would set, with all traffic kept on loopback unless the user has chosen an interface."""
    variables = {
        "RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_RANK": str(rank),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if LOOPBACK_INTERFACE is not None:
        chosen = {name for name, value in (nccl_files() | dict(os.environ)).items() if value}
        variables |= dict.fromkeys({"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - chosen, LOOPBACK_INTERFACE)
    return variables


def nccl_files(root: Path = Path("/")) -> dict[str, str]:
    """The variables that NCCL's configuration files set. The environment beats them."""
    lines = []
    for path in (root / "etc/nccl.conf", Path(os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"))):
        with contextlib.suppress(OSError):
            lines += path.read_text(encoding="utf-8", errors="replace").splitlines()
    return {name.strip(): value.strip() for name, _, value in (line.partition("=") for line in lines)}


def spare_port() -> int:
    """For code that makes its own group. Our own rendezvous is a file, so a race for the port can't hurt it."""
    with contextlib.closing(Socket()) as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def listen_on_loopback(port: int) -> int:
    """Returns the socket's descriptor, which is the caller's to close. Raises `OSError`."""
    with contextlib.closing(Socket()) as listener:
        listener.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
        listener.bind(("127.0.0.1", port))
        listener.listen(SOMAXCONN)
        return int(listener.detach())


class Torchrun(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int


def claim_torchrun() -> Torchrun | None:
    """None in any process that merely inherited torchrun's variables from one that has claimed them."""
    if _MARK not in os.environ or os.environ.setdefault(_OWNER, str(os.getpid())) != str(os.getpid()):
        return None
    try:
        return Torchrun(*(int(os.environ[name.upper()]) for name in Torchrun._fields))
    except (KeyError, ValueError):
        return None


def without_torchrun(environment: Mapping[str, str]) -> dict[str, str]:
    """For a child that is not one of the job's ranks."""
    if _MARK not in environment:
        return dict(environment)
    job = ("TORCHELASTIC_", "MASTER_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return {name: value for name, value in environment.items() if not name.startswith(job)}
