"""Joining a process group, in the order that each vendor needs."""

import contextlib
import datetime
import functools
import importlib
from typing import Any

import torch

from pytest_hwmatrix._model.backends import own_device_string, spec_of
from pytest_hwmatrix._process.environment import listen_on_loopback
from pytest_hwmatrix._system import path_for_narrow_open
from pytest_hwmatrix._torch import devices
from pytest_hwmatrix._vendors.base import vendor_of


def file_store(path: str, world_size: int) -> Any:
    """A rendezvous that needs no port."""
    return torch.distributed.FileStore(path_for_narrow_open(path), world_size)


@functools.cache
def keep_stores_on_loopback() -> None:
    """The store of a group that a test makes listens on every interface, whatever address its ranks are given."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    stock = rendezvous.TCPStore

    def on_loopback(*args: Any, **options: Any) -> Any:
        given = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False)) | options
        if given.get("is_master") and given["host_name"] in ("127.0.0.1", "localhost") and given["port"]:
            # If the port is taken, torch either shares this process's server there, or says so.
            with contextlib.suppress(OSError):
                options["master_listen_fd"] = listen_on_loopback(given["port"])
        return stock(*args, **options)

    vars(rendezvous)["TCPStore"] = on_loopback


def join_group(
    backend: str,
    index: int,
    collective: str,
    store: Any,
    rank: int,
    world_size: int,
    timeout: float,
    *,
    bind_device: bool = False,
) -> Any:
    """Returns the default group. One that a conftest file has already made, as under torchrun, is used as it is.

    A group that is bound to its device makes subgroups by splitting, and that hangs unless all ranks take part.
    """
    spec = spec_of(backend)
    if not spec.group_before_device:
        devices.make_current(backend, index)
    if torch.distributed.is_initialized():
        return torch.distributed.group.WORLD
    device = torch.device(spec.device_string, index) if collective == "nccl" else None
    limit = datetime.timedelta(seconds=timeout)
    store.set_timeout(limit)
    torch.distributed.init_process_group(
        collective,
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=limit,
        device_id=device if bind_device else None,
    )
    if (device is not None or vendor_of(backend).lingering) and not bind_device:
        # The library builds its communicator now, so that its errors come here and not in the test.
        torch.distributed.all_reduce(torch.zeros(1, device=own_device_string(backend, index)))
        devices.synchronize(backend, index)
    return torch.distributed.group.WORLD


def index_in_group(backend: str, index: int) -> int:
    """Where the group starts the device, it also numbers it, and its releases differ in how."""
    return devices.current_index(backend) if spec_of(backend).group_before_device else index


def close_group(backend: str) -> None:
    """Only where the next start would suffer otherwise, since closing can hang."""
    if vendor_of(backend).lingering and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
