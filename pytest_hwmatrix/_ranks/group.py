"""Joining a process group in the order that each vendor needs, and messages through torchrun's store."""

import collections
import contextlib
import datetime
import functools
import importlib
import os
import time
from typing import Any

import torch

from pytest_hwmatrix._model.backends import is_nccl, spec_of
from pytest_hwmatrix._process.channel import from_json, to_json
from pytest_hwmatrix._process.environment import Torchrun, listen_on_loopback
from pytest_hwmatrix._system import path_for_narrow_open
from pytest_hwmatrix._torch import devices, private
from pytest_hwmatrix._vendors.lookup import vendor_of

_POLL_LIMIT = 0.1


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
    vendor = vendor_of(backend)
    vendor.before_group(lambda: devices.make_current(backend, index))
    if torch.distributed.is_initialized():
        return torch.distributed.group.WORLD
    device = torch.device(spec.device_string, index) if is_nccl(collective) else None
    # The newer backend binds every group, by default to this device.
    binds_itself = device is not None and private.binds_every_group(collective)
    if binds_itself and index != int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count():
        bind_device = True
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
    if (device is not None or vendor.needs_orderly_exit()) and not bind_device:
        # The library builds its communicator now, so that its errors come here and not in the test.
        torch.distributed.all_reduce(torch.zeros(1, device=vendor_of(backend).own_device_string(index)))
        devices.synchronize(backend, index)
        if binds_itself:
            torch.distributed.group.WORLD.bound_device_id = None
    return torch.distributed.group.WORLD


def index_in_group(backend: str, index: int) -> int:
    """Where the group starts the device, it also numbers it, and its releases differ in how."""
    return vendor_of(backend).index_in_group(index, lambda: devices.current_index(backend))


def close_group(backend: str) -> None:
    """Only where the next start would suffer otherwise, since closing can hang."""
    if vendor_of(backend).needs_orderly_exit() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def connect(prefix: str, timeout: float) -> Any:
    """One more client of the store that `Exchange` has found or started."""
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    limit = datetime.timedelta(seconds=timeout)
    # Only a server uses libuv. But unless told so, a client also refuses a build without it, as on Windows.
    store = torch.distributed.TCPStore(*address, is_master=False, timeout=limit, use_libuv=False)
    return torch.distributed.PrefixStore(prefix, store)


class Exchange:
    def __init__(self, job: Torchrun, timeout: float) -> None:
        self.job = job
        self._uses: collections.Counter[str] = collections.Counter()
        meeting = torch.distributed.rendezvous("env://", timeout=datetime.timedelta(seconds=timeout))
        self._host = next(meeting)[0]  # on rank 0, this may be the server
        self.prefix = f"hwmatrix/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self.store = torch.distributed.PrefixStore(self.prefix, self._host)

    def new_topic(self, name: str) -> str:
        """The same on all ranks, and another each time that `name` comes up."""
        self._uses[name] += 1
        return f"{name}/{self._uses[name]}"

    def post(self, key: str, value: Any) -> None:
        self.store.set(key, to_json(value))

    def peek(self, key: str) -> Any:
        return from_json(self.store.get(key).decode()) if self.store.check([key]) else None

    def gather(self, topic: str, value: Any, timeout: float) -> list[Any]:
        """Every rank's value; None for one that has left or is late. All ranks get the same answer."""
        self.post(f"{topic}/{self.job.rank}", value)
        deadline, pause = time.monotonic() + timeout, 0.002
        for rank in range(self.job.world_size):
            while not self.store.check([f"{topic}/{rank}"]):
                if time.monotonic() > deadline or self.peek(f"left/{rank}"):
                    self.store.compare_set(f"{topic}/{rank}", "", "null")
                time.sleep(pause)
                pause = min(2 * pause, _POLL_LIMIT)
        values = [self.peek(f"{topic}/{rank}") for rank in range(self.job.world_size)]
        # The first to finish decides, in case a late rank has answered since.
        return list(from_json(self.store.compare_set(f"{topic}/all", "", to_json(values)).decode()))

    def leave(self, timeout: float) -> None:
        """Rank 0 stays until the others have left, since the store may live in its process or its agent."""
        self.post(f"left/{self.job.rank}", True)
        deadline = time.monotonic() + timeout
        everyone = [f"left/{rank}" for rank in range(self.job.world_size)]
        while self.job.rank == 0 and time.monotonic() < deadline and not self.store.check(everyone):
            time.sleep(_POLL_LIMIT / 5)
