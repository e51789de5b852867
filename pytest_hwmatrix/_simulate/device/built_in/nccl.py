"""NCCL on simulated cards: it refuses what NCCL does, and works on streams of its own. gloo carries the data."""

import contextlib
import dataclasses
import functools
import itertools
import os
import socket
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from pytest_hwmatrix._model.backends import is_nccl
from pytest_hwmatrix._model.inventory import is_older
from pytest_hwmatrix._simulate.device import collectives, torch_internals
from pytest_hwmatrix._simulate.device.built_in.binding import Shim
from pytest_hwmatrix._simulate.device.collectives import Collective
from pytest_hwmatrix._simulate.limits import SimulationLimitError
from pytest_hwmatrix._torch.frames import caller
from pytest_hwmatrix._torch.private import has_pair_communicators, library_for, reduction_of

__tracebackhide__ = True
_DTYPES = {
    *(torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
}
#: What profiles call them, where that is not the operator's name.
_TITLES = {
    "allreduce_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "_all_gather_base",
    "_reduce_scatter_base_": "_reduce_scatter_base",
    **dict.fromkeys(("alltoall_", "alltoall_base_"), "all_to_all"),
}
#: Above those of the pool from which `torch.cuda.Stream` draws.
_STREAM_IDS = range(33, 65)


@dataclasses.dataclass
class _Group:
    #: The (device, peer) pairs for which NCCL would have a communicator by now. No peer means all.
    communicators: list[tuple[int, int | None]] = dataclasses.field(default_factory=list)
    #: By device, once an asynchronous call has needed one.
    streams: dict[Any, Any] = dataclasses.field(default_factory=dict)
    #: The works of the batch that is open.
    batch: list[Any] | None = None
    #: This rank's sends to itself and its receives from itself, in that batch.
    to_itself: dict[str, list[Any]] = dataclasses.field(default_factory=lambda: {"send": [], "recv_": []})


class _Transfers(dist.Work):  # type: ignore[misc]
    """Sends and receives. gloo's count as finished only once they have been waited for, which can be done once."""

    def __init__(self, moving: list[Any], queued: list[Any]) -> None:
        """`moving` are gloo's works, and `queued` those that stand for their place on NCCL's stream."""
        super().__init__()
        self.moving, self.queued, self.was_waited_for = moving, queued, False
        self._lock = threading.Lock()
        self._errors: list[RuntimeError] = []

    @classmethod
    def joined(cls, works: list[Any]) -> "_Transfers":
        whole = cls([], [work for work in works if not isinstance(work, cls)])
        for part in works:
            if isinstance(part, cls):
                whole.moving, whole.queued = whole.moving + part.moving, whole.queued + part.queued
                part.moving, part.was_waited_for = [], True
        return whole

    def _move(self) -> None:
        with self._lock:
            while self.moving:
                try:
                    self.moving[0].wait()
                except RuntimeError as error:
                    self._errors.append(error)
                del self.moving[0]

    def finish(self) -> None:
        self._move()
        if self._errors:
            raise self._errors.pop(0)

    def wait(self, timeout: Any = None) -> bool:
        self.was_waited_for = True
        self.finish()
        for work in self.queued:
            work.wait()
        return True

    def get_future(self) -> Any:
        self.finish()
        return self.queued[-1].get_future()

    def is_completed(self) -> bool:
        if self.moving and not self._lock.locked():
            threading.Thread(target=self._move, name="hwmatrix-transfers", daemon=True).start()
        return not self.moving and all(work.is_completed() for work in self.queued)


class Nccl:
    def __init__(self, shim: Shim, card_of: Callable[[int], int]) -> None:
        """`card_of` gives the physical card behind a device's index."""
        self._shim, self._card_of = shim, card_of
        self._groups: weakref.WeakKeyDictionary[Any, _Group] = weakref.WeakKeyDictionary()
        self._stream_ids = itertools.cycle(_STREAM_IDS)
        #: C++ may hold them too, and needs their Python side to stay.
        self._transfers: list[_Transfers] = []

    def install(self) -> list[Any]:
        torch_internals.provide_nccl(ProcessGroupNCCL)
        torch_internals.provide_batches(_serves, self._open_batch, self._close_batch)
        torch_internals.replace_split_group(_split_group)
        torch_internals.before_device_synchronizes(self._finish_transfers)
        self._adapt_works()
        self._limit_traces()
        return collectives.register("CUDA", self.run)

    def _adapt_works(self) -> None:
        is_completed, wait, get_future = dist.Work.is_completed, dist.Work.wait, dist.Work.get_future

        def wait_in_time(work: Any, *timeout: Any, **options: Any) -> Any:
            if not (timeout or options) or not is_completed(work):
                return wait(work, *timeout, **options)
            if os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1":  # a collective here has waited for its peers already
                raise SimulationLimitError("NCCL's blocking wait with a timeout")
            return wait(work)

        def hand_over(work: Any) -> Any:
            """torch's own tests leave futures unwaited for, so what is done with one is not judged."""
            if self._groups and is_completed(work):
                with contextlib.suppress(RuntimeError):  # the future has it too
                    wait(work)
            return get_future(work)

        # Whoever is told that a collective has finished may use its tensors.
        dist.Work.is_completed = lambda work: is_completed(work) and self._wait_for_streams()
        dist.Work.wait, dist.Work.get_future = wait_in_time, hand_over

    def _limit_traces(self) -> None:
        export = torch.profiler.profile.export_chrome_trace

        def export_without_nccl(profile: Any, *args: Any, **options: Any) -> Any:
            is_of_cards = self._groups and torch.profiler.ProfilerActivity.CUDA in profile.activities
            if is_of_cards and any(event.name.startswith("nccl:") for event in profile.events()):
                raise SimulationLimitError("a trace of NCCL's kernels")
            return export(profile, *args, **options)

        torch.profiler.profile.export_chrome_trace = export_without_nccl

    def _finish_transfers(self) -> None:
        """They run on the device, so waiting for that waits for them."""
        transfers, self._transfers = self._transfers, []
        for each in transfers:
            each.finish()

    def run(self, call: Collective) -> Any:
        if not _serves(call.group, call.device):
            return collectives.run(call)
        if torch.cuda.is_current_stream_capturing():
            raise SimulationLimitError("a collective in a CUDA graph")
        state, peer = self._state_of(call.group), call.arguments.get("dst", call.arguments.get("src"))
        if call.name == "barrier":
            self._check_cards(call.group, self._device_for_barrier(call), None)
            collectives.over_gloo(call)
            for stream in (*state.streams.values(), torch.accelerator.current_stream()):
                stream.record_event().synchronize()
            return call.returning(torch_internals.finished_work([]))
        _check_arguments(call)
        self._check_cards(call.group, call.device.index, peer)
        outputs = set(map(id, call.outputs))
        inputs = [each for each in call.tensors if id(each) not in outputs] or call.tensors
        self._shim.call("show_in_profile", f"nccl:{_TITLES.get(call.name, call.name.strip('_'))}", inputs)
        work = self._queue(call, state)
        if peer is not None:
            work = self._kept(_Transfers(self._start_transfer(call, state, peer), [work]))
        else:
            collectives.over_gloo(call)
        if state.batch is not None:
            state.batch.append(work)
        return call.returning(work)

    def _state_of(self, group: Any) -> _Group:
        return self._groups.setdefault(group, _Group())

    def _kept(self, transfers: _Transfers) -> _Transfers:
        self._transfers = [*(each for each in self._transfers if not each.was_waited_for), transfers]
        return transfers

    def _queue(self, call: Collective, state: _Group) -> Any:
        """As `collective` in ProcessGroupNCCL.cpp: an asynchronous call runs on NCCL's stream, behind this one."""
        device = call.device
        current, own = torch.accelerator.current_stream(device), state.streams.get(device)
        if not call.arguments.get("async_op", True):
            if own is not None:  # NCCL keeps the calls of one communicator in order
                current.wait_stream(own)
            self._note_uses(call)
            return torch_internals.finished_work(call.outputs)
        if own is None:
            identity = {"device_index": device.index, "device_type": current.device_type}
            own = state.streams[device] = torch.Stream(stream_id=next(self._stream_ids), **identity)
        own.wait_stream(current)
        with own:
            self._note_uses(call)
            return torch_internals.finished_work(call.outputs or call.tensors, [device])

    def _note_uses(self, call: Collective) -> None:
        is_root = call.arguments.get("root_rank") == call.group.rank()
        only_reads = call.name == "send" or (call.name, is_root) in (("broadcast_", True), ("reduce_", False))
        written = set() if only_reads else set(map(id, call.outputs))
        name = "dist." + next(reversed(caller()[2]), call.name.strip("_"))
        for tensor in call.tensors:
            self._shim.note_use(tensor, id(tensor) in written, name)

    def _wait_for_streams(self) -> bool:
        for state in self._groups.values():
            for stream in state.streams.values():
                stream.query()
        return True

    def _start_transfer(self, call: Collective, state: _Group, peer: int) -> list[Any]:
        if peer == call.group.rank() and state.batch is not None:
            state.to_itself[call.name] += call.tensors
            return []
        # NCCL matches by order alone, within a communicator. A call from C++ may be in a batch that we can't see.
        is_plain = state.batch is None and bool(caller()[2])
        is_on_pair = is_plain and has_pair_communicators(call.group, library_for(call.group, "cuda") or "")
        return [collectives.over_gloo(call._replace(arguments=call.arguments | {"tag": int(is_on_pair)}))]

    def _open_batch(self, group: Any) -> None:
        self._state_of(group).batch = []

    def _close_batch(self, group: Any) -> Any:
        state = self._state_of(group)
        works, state.batch = state.batch or [], None
        sent, received = state.to_itself.values()
        state.to_itself = {"send": [], "recv_": []}
        if len(sent) != len(received):  # ncclInvalidUsage in src/enqueue.cc
            raise dist.DistBackendError("NCCL error: Trying to send to self without a matching recv, or the reverse")
        for source, target in zip(sent, received, strict=True):
            torch_internals.on_host(target).copy_(torch_internals.on_host(source).view_as(target))
        return self._kept(_Transfers.joined(works))

    def _device_for_barrier(self, call: Collective) -> int:
        """As `ProcessGroupNCCL::barrier` and `guessDeviceId` choose it."""
        bound, used = call.group.bound_device_id, [index for index, _ in self._state_of(call.group).communicators]
        guess = min(used, default=dist.get_rank() % torch.cuda.device_count())
        return int(next(iter(call.arguments["device_ids"]), guess if bound is None else bound.index))

    def _check_cards(self, group: Any, index: int, peer: int | None) -> None:
        """When NCCL makes a communicator, no two of its ranks may have the same host and card (src/init.cc)."""
        known = self._state_of(group).communicators
        if (index, peer) in known or (index, None) in known or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
            return
        store, card = group.get_group_store(), f"{self._card_of(index)} of {_host()}"
        folder = f"hwmatrix/card/{sum(each is None for _, each in known)}"  # each communicator has its own cards
        store.set(f"{folder}/{group.rank()}", card)
        known.append((index, peer))
        for rank in range(group.size()) if peer is None else [peer]:
            # A send does not wait for its peer here, or two that are queued together could never start.
            key = f"{folder}/{rank}"
            if rank != group.rank() and (peer is None or store.check([key])) and store.get(key).decode() == card:
                known.pop()
                raise dist.DistBackendError(
                    "NCCL error: invalid usage (ncclInvalidUsage). "
                    f"Duplicate GPU detected : rank {group.rank()} and rank {rank} both on CUDA device {card}"
                )


@functools.cache
def _host() -> str:
    """`getHostHash` in src/misc/utils.cc, which is worked out once."""
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def _serves(group: Any, device: Any) -> bool:
    return is_nccl(library_for(group, device.type))


def _split_group(
    stock: Callable[..., Any], parent_pg: Any = None, split_ranks: Any = None, *others: Any, **options: Any
) -> Any:
    """As a group that its members make, since gloo's split would copy NCCL's options."""
    parent, is_old = parent_pg or dist.group.WORLD, is_older(str(torch.__version__), "2.14")
    is_refused = not split_ranks or (is_old and dist.group.WORLD.bound_device_id is None)
    if is_refused or not _serves(parent, torch.device("cuda")):
        return stock(parent_pg, split_ranks, *others, **options)
    own = next((ranks for ranks in split_ranks if parent.rank() in ranks), None)
    if own is None:
        return None if is_old else dist.GroupMember.NON_GROUP_MEMBER
    options |= dict(zip(("timeout", "pg_options", "group_desc", "backend"), others, strict=False))
    options["backend"] = options.get("backend") or dist.get_backend(parent)
    members = [dist.get_global_rank(parent, rank) for rank in own]
    return dist.new_group(
        members, use_local_synchronization=True, device_id=parent.bound_device_id, sort_ranks=is_old, **options
    )


def _check_arguments(call: Collective) -> None:
    name, _, arguments, group, tensors = call
    if name == "recv_any_source_":
        raise dist.DistBackendError("ProcessGroupNCCL does not support recvAnysource")
    if any(tensor.is_cpu for tensor in tensors):
        raise ValueError("Tensors must be CUDA and dense")
    device = tensors[0].device
    if any(tensor.device != device for tensor in tensors):
        raise ValueError("Tensors must be on the same GPU device")
    if group.bound_device_id not in (None, device):
        raise dist.DistBackendError(
            "Attempt to perform collective on tensor not on device passed to init_process_group"
        )
    # The lists of all_gather and reduce_scatter go through a flat buffer, so any layout will do for them.
    buffered = {"allgather_": "output_tensors", "reduce_scatter_": "input_tensors"}.get(name)
    exempt = {id(tensor) for row in arguments.get(buffered or "", ()) for tensor in row}
    for tensor in tensors:
        if name in ("send", "recv_") and not torch_internals.is_dense(tensor):
            raise ValueError("Tensors for P2P must be non-overlapping and dense")
        if (
            name not in ("send", "recv_")
            and id(tensor) not in exempt
            and not torch_internals.is_contiguous_somehow(tensor)
        ):
            raise ValueError("Tensors must be contiguous")
        if tensor.dtype not in _DTYPES and not tensor.is_complex():
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    if "reduce_op" in arguments:
        _check_reduction(reduction_of(arguments["reduce_op"]), tensors[0].dtype)


def _check_reduction(kind: str, dtype: Any) -> None:
    if kind in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{kind} with NCCL")
    if kind == "AVG" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")


class _MakesGloo(type):
    """torch checks the type of what it has just made. Later, that must pass for the gloo that it is."""

    just_made: ClassVar[list[Any]] = []

    def __call__(cls, store: Any, rank: int, size: int, options: Any = None, device: Any = None) -> Any:
        if not getattr(options, "group_name", ""):  # calls on it would not pass the dispatcher
            raise SimulationLimitError("a ProcessGroupNCCL that is made directly")
        gloo = torch_internals.new_gloo(store, rank, size, options)
        cls.just_made[:] = [gloo]
        return gloo

    def __instancecheck__(cls, instance: object) -> bool:
        return bool(cls.just_made) and cls.just_made.pop() is instance


class ProcessGroupNCCL(metaclass=_MakesGloo):
    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, types.SimpleNamespace()
            self._timeout = dist.constants.default_pg_timeout
