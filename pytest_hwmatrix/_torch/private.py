"""Every call into torch's private API, but for those of the simulated device."""

import contextlib
import datetime
from collections.abc import Iterator
from typing import Any

import torch

from pytest_hwmatrix._model.errors import private_attribute


def _private(path: str, owner: Any = torch) -> Any:
    return private_attribute(owner, path, "torch")


def collectives_issued() -> dict[str, int | None]:
    """How many operations this rank has issued on each of its groups, where the library counts them."""
    counts: dict[str, int | None] = {}
    for group, name in _private("distributed.distributed_c10d._world.pg_names").items():
        counts[name] = None
        with contextlib.suppress(RuntimeError):
            counts[name] = int(_private("_get_sequence_number_for_group", group)())
    return counts


@contextlib.contextmanager
def group_timeout(group: Any, collective: str, seconds: float) -> Iterator[None]:
    """Other libraries keep the timeout with which their group was made."""
    if collective not in ("gloo", "nccl"):
        yield
        return
    set_timeout = _private("distributed.distributed_c10d._set_pg_timeout")
    earlier = _private("options._timeout", _private("_get_backend", group)(_private("_device_types", group)[0]))
    set_timeout(datetime.timedelta(seconds=seconds), group)
    try:
        yield
    finally:
        if torch.distributed.is_initialized() and torch.distributed.group.WORLD is group:
            set_timeout(earlier, group)


def set_global_precision(precision: str) -> None:
    """`torch.backends.fp32_precision`, which refuses to be set after `disable_global_flags`."""
    _private("_C._set_fp32_precision_setter")("generic", "all", precision)


def abort_groups() -> None:
    """Make collectives that are waiting, in any thread, raise."""
    for group in list(_private("distributed.distributed_c10d._world.pg_names")):
        with contextlib.suppress(RuntimeError):  # not every library can
            group.abort()


def has_context(device_type: str, index: int) -> bool:
    """False only for a device that this process is known not to have touched."""
    return device_type != "cuda" or bool(_private("_C._cuda_hasPrimaryContext")(index))


def free_library_workspaces() -> None:
    """cuBLAS keeps its workspace after the first matrix product, which would look like a leak."""
    if torch.cuda.is_initialized():
        _private("_C._cuda_clearCublasWorkspaces")()


def explicit_default_device() -> Any:
    """What `set_default_device` was given. `get_default_device` would allocate on it, and never says None."""
    return getattr(getattr(_private("_GLOBAL_DEVICE_CONTEXT"), "device_context", None), "device", None)


def default_tolerances(*dtypes: Any) -> tuple[float, float]:
    rtol, atol = _private("testing._comparison.default_tolerances")(*dtypes)
    return rtol, atol


def extension_slot_owner() -> str | None:
    name = str(_private("_C._get_privateuse1_backend_name")())
    return None if name == "privateuseone" else name
