"""Device memory is host memory, so a CPU tensor can stand for a device tensor."""

from typing import Any

import torch

from pytest_hwmatrix._simulate.device import private

CPU = torch.device("cpu")


def on_host(tensor: Any) -> Any:
    """A CPU tensor over the same bytes. It is valid only while `tensor` lives."""
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)
    if not tensor.untyped_storage().nbytes():
        raise RuntimeError("an illegal memory access was encountered: the tensor's storage has been freed")
    host = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(
        private.borrow_on_host(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    if tensor.is_conj() or tensor.is_neg():
        private.copy_lazy_flags(tensor, host)
    return host


def aten_operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")
