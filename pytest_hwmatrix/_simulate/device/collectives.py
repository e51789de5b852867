"""Collectives on a simulated device run over gloo, on CPU aliases. As "nccl", they refuse what NCCL does."""

import functools
import os
import socket
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from pytest_hwmatrix._simulate.device import private
from pytest_hwmatrix._simulate.device.private import on_host
from pytest_hwmatrix._simulate.limits import SimulationLimitError
from pytest_hwmatrix._torch.private import reduction_of

__tracebackhide__ = True
_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
#: These go by the number of elements, where gloo wants shapes to agree.
_FLAT = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
)
_DTYPES = {
    *(torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
}
#: By group: the (device, peer) pairs for which NCCL would have a communicator by now. No peer means all.
_communicators: "weakref.WeakKeyDictionary[Any, list[tuple[int, int | None]]]" = weakref.WeakKeyDictionary()
#: The physical card behind a device index. Empty unless NCCL is simulated.
_card_of: list[Callable[[int], int]] = []


def register(key: str) -> list[Any]:
    if not dist.is_available():
        return []
    c10d = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding torch's kernels, which would refuse our tensors
        for operator in private.operators_with_kernels("c10d", "CPU"):
            c10d.impl(operator, functools.partial(_run, operator), key)
    return [c10d]


def _run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    schema = private.schema_of(operator)
    name = schema.name.partition("::")[2]
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    group, tensors = dist.ProcessGroup.unbox(given["process_group"]), _tensors_in(list(given.values()))
    device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
    if serves(group, device):
        check(name, group, given, tensors)
        given |= {"tag": 0} if "tag" in given else {}  # NCCL matches by order alone
    with torch.no_grad():
        host = {key: _aliases(value, flat=name in _FLAT) for key, value in given.items()}
        host["process_group"] = private.gloo_for_host(group, device).boxed()
        if name in _POINT_TO_POINT:  # waiting here would deadlock an exchange
            return operator(**host)
        _complete(name, operator, host, group)
    if name == "barrier":
        torch.accelerator.synchronize(device)
    outputs = next(iter(given.values()))
    work = private.finished_work(_tensors_in(outputs)).boxed()
    return {0: None, 1: work, 2: (outputs, work)}[len(schema.returns)]


def _tensors_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _aliases(value: Any, *, flat: bool) -> Any:
    if isinstance(value, list | tuple):
        return [_aliases(item, flat=flat) for item in value]
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    alias = on_host(value).view(-1) if flat else on_host(value)
    alias.owner = value  # gloo may hold the alias for longer than the caller holds the tensor
    return alias


def _complete(name: str, operator: Any, host: dict[str, Any], group: Any) -> None:
    """With what accelerators' libraries can do, and gloo can't or does otherwise."""
    outputs = _tensors_in(next(iter(host.values())))
    is_output_here = name != "reduce_" or host["root_rank"] == group.rank()
    if not is_output_here:  # gloo would use the tensor for partial sums
        host["tensors"] = outputs = [tensor.clone() for tensor in outputs]
    reduction = reduction_of(host["reduce_op"]) if "reduce_op" in host else None
    if reduction == "PREMUL_SUM":  # torch does not let Python see its factor
        raise SimulationLimitError("ReduceOp.PREMUL_SUM")
    if reduction == "AVG":
        host["reduce_op"] = private.boxed_sum()
    if name == "allgather_" and len({tensor.shape for tensor in outputs + host["input_tensors"]}) > 1:
        _gather_uneven(dist.ProcessGroup.unbox(host["process_group"]), outputs, host["input_tensors"][0])
    elif name == "alltoall_":
        _exchange(dist.ProcessGroup.unbox(host["process_group"]), outputs, host["input_tensors"])
    else:
        result = operator(**host)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            private.wait_for_work(work)
    for tensor in outputs if reduction == "AVG" else ():
        tensor.div_(group.size(), rounding_mode=None if tensor.is_floating_point() or tensor.is_complex() else "trunc")


def _gather_uneven(gloo: Any, outputs: list[Any], own: Any) -> None:
    outputs[gloo.rank()].copy_(own.view_as(outputs[gloo.rank()]))
    for root, tensor in enumerate(outputs):
        gloo.broadcast(tensor, root).wait()


def _exchange(gloo: Any, outputs: list[Any], inputs: list[Any]) -> None:
    sizes = [tensor.numel() for tensor in outputs]
    sent = torch.cat([tensor.reshape(-1) for tensor in inputs])
    received = sent.new_empty(sum(sizes))
    gloo.alltoall_base(received, sent, sizes, [tensor.numel() for tensor in inputs]).wait()
    for tensor, part in zip(outputs, received.split(sizes), strict=True):
        tensor.copy_(part.view_as(tensor))


class _MakesGloo(type):
    """torch checks the type of what it has just made. Later, that must pass for the gloo that it is."""

    just_made: ClassVar[list[Any]] = []

    def __call__(cls, store: Any, rank: int, size: int, options: Any, device: Any = None) -> Any:
        gloo = private.new_gloo(store, rank, size, options)
        cls.just_made[:] = [gloo]
        return gloo

    def __instancecheck__(cls, instance: object) -> bool:
        return bool(cls.just_made) and cls.just_made.pop() is instance


class ProcessGroupNCCL(metaclass=_MakesGloo):
    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, types.SimpleNamespace()
            self._timeout = dist.constants.default_pg_timeout


def provide(card_of: Callable[[int], int]) -> None:
    _card_of.append(card_of)
    private.provide_nccl(ProcessGroupNCCL)


def serves(group: Any, device: Any) -> bool:
    """Also under its other names, such as "nccl2"."""
    return bool(_card_of) and f"{device.type}:nccl" in dist.get_backend_config(group)


def check(name: str, group: Any, arguments: dict[str, Any], tensors: list[Any]) -> None:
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
        if name in ("send", "recv_") and not private.is_dense(tensor):
            raise ValueError("Tensors for P2P must be non-overlapping and dense")
        if name not in ("send", "recv_") and id(tensor) not in exempt and not private.is_contiguous_somehow(tensor):
            raise ValueError("Tensors must be contiguous")
        if tensor.dtype not in _DTYPES and not tensor.is_complex():
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    if "reduce_op" in arguments:
        _check_reduction(reduction_of(arguments["reduce_op"]), tensors[0].dtype)
    _check_cards(group, device.index, arguments.get("dst", arguments.get("src")))


def _check_reduction(kind: str, dtype: Any) -> None:
    if kind in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{kind} with NCCL")
    if kind == "AVG" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")


def _check_cards(group: Any, index: int, peer: int | None) -> None:
    """When NCCL makes a communicator, each of its ranks needs a card of its own."""
    known = _communicators.setdefault(group, [])
    if (index, peer) in known or (index, None) in known or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1":
        return
    store, card = group.get_group_store(), f"{_card_of[0](index)} of {socket.gethostname()}"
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
