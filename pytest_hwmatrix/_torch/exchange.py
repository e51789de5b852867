"""Small messages between the processes of a torchrun job, through the job's own store."""

import collections
import datetime
import os
import time
from typing import Any

import torch

from pytest_hwmatrix._process.channel import from_json, to_json
from pytest_hwmatrix._process.torchrun import Torchrun

_POLL_LIMIT = 0.1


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
