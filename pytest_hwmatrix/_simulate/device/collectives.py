"""Collectives on a simulated device run over gloo, on CPU aliases of their tensors."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist

from pytest_hwmatrix._simulate.device import nccl, private
from pytest_hwmatrix._simulate.device.aliases import on_host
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
    if nccl.serves(group, device):
        nccl.check(name, group, given, tensors)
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
