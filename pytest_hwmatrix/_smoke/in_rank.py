"""A rank of the smoke test: it runs collectives on data that depends on the rank, and checks every value."""

import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process import worker
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._ranks import group
from pytest_hwmatrix._ranks.event_log import EventWriter
from pytest_hwmatrix._ranks.protocol import Close, SmokeJob, from_line, receive_order
from pytest_hwmatrix._ranks.results import SmokeProgress
from pytest_hwmatrix._torch import devices
from pytest_hwmatrix._vendors.lookup import vendor_of

# This is 1 MiB of float32, which spans several of NCCL's channels.
_ELEMENTS = 1 << 18
_WARM_UPS = 2
_REPEATS = 5


class _WrongDataError(Exception):
    """A collective has given a wrong result. The text follows the rank's name in a sentence."""


def main(channel: Channel, job_line: str) -> None:
    """Run the collectives, report how that has ended, and stay until the owner is done."""
    job: SmokeJob = from_line(job_line)
    rank = _SmokeRank(job, EventWriter(job.folder, job.membership.rank, channel))
    try:
        rank.run()
    except _WrongDataError as error:
        rank.report(ending="wrong data", problem=str(error))
    except Exception as error:
        problem = f"raised {describe_error(error)}"
        early_start_code = vendor_of(job.backend).early_start_code([str(error)])
        if early_start_code:
            problem += f" ({early_start_code})"  # in the error itself, it comes lines later
        rank.report(ending="raised", problem=problem)
    else:
        rank.report(ending="passed", phase="done")
    # Leaving early would cut off the ranks that are still at work.
    if isinstance(receive_order(channel), Close):
        group.close_group(job.backend)
        worker.run_exit_handlers()


class _SmokeRank:
    """Goes through the smoke test's phases, and reports each before it starts."""

    def __init__(self, job: SmokeJob, events: EventWriter) -> None:
        self._job = job
        self._events = events
        self._rank = job.membership.rank
        self._size = job.membership.world_size
        self._index = job.device_index
        self._progress = SmokeProgress()

    def report(self, **changes: Any) -> None:
        """Change some fields of this rank's progress, and send it."""
        self._progress = self._progress._replace(**changes)
        self._events.announce(self._progress)

    def run(self) -> None:
        """Run all phases. Raise `_WrongDataError` at the first wrong value."""
        torch.set_num_threads(1)
        devices.ensure_backend(self._job.backend, self._job.loader)
        self.report(phase="rendezvous")
        self._join()
        self.report(phase="all-reduce")
        self._all_reduce()
        self.report(phase="broadcast")
        self._broadcast()
        self.report(phase="all-gather")
        self._all_gather()
        if self._size == 1:
            return
        self.report(phase="send/receive")
        if _group_can_send():
            self._pass_round_the_ring()
        else:
            self.report(left_out=["send/receive"])
        if self._job.sizes:
            self.report(phase="bandwidth")
            self.report(seconds=list(self._time_all_reduce()))

    def _join(self) -> None:
        job = self._job
        # This is later than the owner's deadline, so that the owner is the one to describe a hang.
        timeout = 2 * job.timeout + 30
        group.join_group(job.backend, job.device_index, job.membership, timeout, bind_device=True)
        self._index = group.index_in_group(job.backend, job.device_index)

    @property
    def _device(self) -> str:
        return vendor_of(self._job.backend).own_device_string(self._index)

    def _own_data(self) -> Any:
        return _data(self._rank).to(self._device)

    def _buffer(self) -> Any:
        """Return a tensor to receive into. It holds no rank's data, so a transfer that does nothing is noticed."""
        return _data(self._size).to(self._device)

    def _all_reduce(self) -> None:
        total = self._own_data()
        dist.all_reduce(total)
        _check(total, sum(map(_data, range(self._size))))

    def _broadcast(self) -> None:
        for source in sorted({0, self._size - 1}):
            shared = self._own_data()
            dist.broadcast(shared, src=source)
            _check(shared, _data(source), source)

    def _all_gather(self) -> None:
        parts = [self._buffer() for _ in range(self._size)]
        dist.all_gather(parts, self._own_data())
        for source, part in enumerate(parts):
            _check(part, _data(source), source)

    def _pass_round_the_ring(self) -> None:
        following = (self._rank + 1) % self._size
        previous = (self._rank - 1) % self._size
        received = self._buffer()
        transfers = [dist.P2POp(dist.isend, self._own_data(), following), dist.P2POp(dist.irecv, received, previous)]
        if self._rank % 2:
            transfers.reverse()
        # A batch stays on the group's communicator. One for each pair would log all its ranks as 0 and 1.
        for work in dist.batch_isend_irecv(transfers):
            work.wait()
        _check(received, _data(previous), previous)

    def _time_all_reduce(self) -> Iterator[tuple[int, float]]:
        """Yield each message size with the seconds for one all-reduce, for as long as all ranks have the memory."""
        for size_bytes in self._job.sizes:
            try:
                message = torch.zeros(size_bytes // 4, dtype=torch.float32, device=self._device)
            except torch.OutOfMemoryError:
                message = None
            ranks_without_memory = torch.tensor([float(message is None)]).to(self._device)
            dist.all_reduce(ranks_without_memory)
            if ranks_without_memory.item():
                return  # someone else is using the card, which is no fault of the wiring
            self._mean_seconds(message, _WARM_UPS)
            yield size_bytes, self._mean_seconds(message, _REPEATS)

    def _mean_seconds(self, message: Any, repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(message)
        devices.synchronize(self._job.backend, self._index)
        return (time.perf_counter() - start) / repeats


def _group_can_send() -> bool:
    """Say whether the group has `send`. One that is written in Python has only the methods that it defines."""
    kind = type(dist.group.WORLD)
    return kind is dist.ProcessGroup or kind.send is not dist.ProcessGroup.send


def _data(rank: int) -> Any:
    """Return values that differ by rank and by position. Whole numbers this small add up exactly, in any order."""
    positions = torch.arange(_ELEMENTS, device="cpu")
    return ((positions * 7 + rank * 31) % 251 + 1).to(torch.float32)


def _check(result: Any, expected: Any, source: int | None = None) -> None:
    """Raise `_WrongDataError` unless the result is as expected. `source` is the rank that it has come from."""
    actual = result.cpu()
    wrong = (actual != expected).nonzero().flatten()
    if len(wrong):
        first = int(wrong[0])
        origin = "" if source is None else f" from rank {source}"
        raise _WrongDataError(
            f"got wrong data{origin} ({len(wrong)} of {len(actual)} values; "
            f"the first is {actual[first].item():g} instead of {expected[first].item():g})"
        )
