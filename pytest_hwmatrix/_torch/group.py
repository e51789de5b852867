"""Joining a process group, in the order that each vendor needs."""

import datetime
from typing import Any

import torch

from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._torch import devices


def file_store(path: str, world_size: int) -> Any:
    """A rendezvous that needs no port."""
    return torch.distributed.FileStore(path, world_size)


def join_group(
    backend: str, index: int, collective: str, store: Any, rank: int, world_size: int, timeout: float
) -> Any:
    """Returns the default group. One that a conftest file has already made, as under torchrun, is used as it is."""
    spec = spec_of(backend)
    if not spec.group_before_device:
        devices.make_current(backend, index)
    if torch.distributed.is_initialized():
        return torch.distributed.group.WORLD
    # With a device, NCCL builds its communicator at once, so that its errors come here and not later.
    bound = {"device_id": torch.device(spec.device_string, index)} if collective == "nccl" else {}
    limit = datetime.timedelta(seconds=timeout)
    store.set_timeout(limit)
    torch.distributed.init_process_group(
        collective, store=store, rank=rank, world_size=world_size, timeout=limit, **bound
    )
    return torch.distributed.group.WORLD
