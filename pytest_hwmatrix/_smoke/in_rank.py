"""Runs in each rank: collectives on rank-dependent data, with every value checked."""

import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process import worker
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._ranks import group
from pytest_hwmatrix._torch import devices
from pytest_hwmatrix._torch.devices import ensure_backend
from pytest_hwmatrix._vendors.lookup import vendor_of

# 1 MiB of float32, which spans several of NCCL's channels.
_ELEMENTS = 1 << 18
_WARM_UPS, _REPEATS = 2, 5


class _WrongDataError(Exception):
    pass


def main(channel: Channel, job: Json) -> None:
    try:
        for phase in _Collectives(channel, job).phases():
            channel.send(phase=phase)
    except _WrongDataError as error:
        channel.send(ending="wrong data", problem=str(error))
    except Exception as error:
        early_start = vendor_of(job["backend"]).early_start_code([str(error)])
        code = f" ({early_start})" if early_start else ""  # it comes lines later
        channel.send(ending="raised", problem=f"raised {describe_error(error)}{code}")
    else:
        channel.send(ending="passed", phase="done")
    if channel.receive():  # leaving early would cut off the ranks that are still at work
        group.close_group(job["backend"])
        worker.run_exit_handlers()


class _Collectives:
    def __init__(self, channel: Channel, job: Json) -> None:
        self._channel, self._job = channel, job
        self._rank, self._size = job["rank"], job["world_size"]

    def phases(self) -> Iterator[str]:
        """Yields each phase's name before doing its work."""
        job, rank, size = self._job, self._rank, self._size
        torch.set_num_threads(1)
        ensure_backend(job["backend"], job["loader"])
        yield "rendezvous"
        meeting = job["meeting"]
        store = group.connect(meeting, job["timeout"]) if job["cluster"] else group.file_store(meeting, size)
        # Later than the parent's deadline, so that the parent is the one to describe a hang.
        limit = 2 * job["timeout"] + 30
        group.join_group(job["backend"], job["index"], job["collective"], store, rank, size, limit, bind_device=True)
        job["index"] = group.index_in_group(job["backend"], job["index"])
        job["device"] = vendor_of(job["backend"]).own_device_string(job["index"])
        yield "all-reduce"
        total = self._on_device(rank)
        dist.all_reduce(total)
        _check(total, sum(map(_data, range(size))))
        yield "broadcast"
        for source in dict.fromkeys((0, size - 1)):
            shared = self._on_device(rank)
            dist.broadcast(shared, src=source)
            _check(shared, _data(source), source)
        yield "all-gather"
        gathered = [self._on_device(size) for _ in range(size)]
        dist.all_gather(gathered, self._on_device(rank))
        for source, part in enumerate(gathered):
            _check(part, _data(source), source)
        if size > 1:
            yield "send/receive"
            if _group_can_send():
                self._pass_round_the_ring()
            else:
                self._channel.send(left_out=["send/receive"])
        if size > 1 and job["sizes"]:
            yield "bandwidth"
            self._channel.send(seconds=list(self._time_all_reduce()))

    def _on_device(self, rank: int) -> Any:
        return _data(rank).to(self._job["device"])

    def _pass_round_the_ring(self) -> None:
        rank, size = self._rank, self._size
        received = self._on_device(size)
        steps = [
            dist.P2POp(dist.isend, self._on_device(rank), (rank + 1) % size),
            dist.P2POp(dist.irecv, received, (rank - 1) % size),
        ]
        # A batch stays on the group's communicator. One for each pair would log all its ranks as 0 and 1.
        for work in dist.batch_isend_irecv(steps[::-1] if rank % 2 else steps):
            work.wait()
        _check(received, _data((rank - 1) % size), (rank - 1) % size)

    def _time_all_reduce(self) -> Iterator[tuple[int, float]]:
        for size_bytes in self._job["sizes"]:
            try:
                message = torch.zeros(size_bytes // 4, dtype=torch.float32, device=self._job["device"])
            except torch.OutOfMemoryError:
                message = None
            lacking = torch.tensor([float(message is None)]).to(self._job["device"])
            dist.all_reduce(lacking)
            if lacking.item():
                return  # someone else is using the card, which is no fault of the wiring
            self._repeat(message, _WARM_UPS)
            yield size_bytes, self._repeat(message, _REPEATS)

    def _repeat(self, message: Any, times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            dist.all_reduce(message)
        devices.synchronize(self._job["backend"], self._job["index"])
        return (time.perf_counter() - start) / times


def _group_can_send() -> bool:
    """A group that is written in Python has only the methods that it defines."""
    kind = type(dist.group.WORLD)
    return kind is dist.ProcessGroup or kind.send is not dist.ProcessGroup.send


def _data(rank: int) -> Any:
    """Differs by rank and by position. Whole numbers this small add up exactly, in any order."""
    return ((torch.arange(_ELEMENTS, device="cpu") * 7 + rank * 31) % 251 + 1).to(torch.float32)


def _check(result: Any, expected: Any, source: int | None = None) -> None:
    found = result.cpu()
    wrong = (found != expected).nonzero().flatten()
    if len(wrong):
        first = int(wrong[0])
        origin = "" if source is None else f" from rank {source}"
        raise _WrongDataError(
            f"got wrong data{origin} ({len(wrong)} of {len(found)} values; "
            f"the first is {found[first].item():g} instead of {expected[first].item():g})"
        )
