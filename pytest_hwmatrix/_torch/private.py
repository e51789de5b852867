"""Every call into torch's private API. A release of torch that moves one breaks only this module."""

import contextlib
import ctypes
import datetime
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_hwmatrix._model.errors import private_attribute


def _private(path: str, owner: Any = torch) -> Any:
    return private_attribute(owner, path, "torch")


# Ranks and fault containment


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


# The simulated device

_EXTENSION_DEVICE = 12  # kDLExtDev
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_DeviceLabel = ctypes.c_int32 * 2


def missing_simulation_hook() -> str | None:
    from torch.utils import backend_registration

    hooks = (
        (backend_registration, "_setup_privateuseone_for_python_backend"),
        (torch._C, "_construct_storage_from_data_pointer"),
        (torch._C, "_from_dlpack"),
    )
    return next((name for owner, name in hooks if not hasattr(owner, name)), None)


def extension_slot_owner() -> str | None:
    name = str(_private("_C._get_privateuse1_backend_name")())
    return None if name == "privateuseone" else name


def register_python_backend(name: str, module: Any) -> None:
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, backend_module=module)


def relabel(host: Any, index: int) -> Any:
    """A tensor on the extension device that shares, and keeps alive, the memory of `host`."""
    capsule = torch.utils.dlpack.to_dlpack(host)
    # In a DLTensor, the device's type and index follow the data pointer.
    _DeviceLabel.from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = [_EXTENSION_DEVICE, index]
    return torch._C._from_dlpack(capsule)


def borrow_on_host(storage: Any) -> Any:
    """A CPU storage over the same bytes. It is valid only while `storage` lives."""
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())


def copy_lazy_flags(source: Any, target: Any) -> None:
    _private("_C._set_conj")(target, source.is_conj())
    _private("_C._set_neg")(target, source.is_neg())


def is_virtual_zero(tensor: Any) -> bool:
    """Such a tensor has no memory at all."""
    return bool(tensor._is_zerotensor())


def run_cpu_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """For kernels that only edit metadata, and so can take device tensors as they are."""
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def schema_of(operator: Any) -> Any:
    return operator._schema


def operators_with_kernels(namespace: str, *keys: str) -> Iterator[Any]:
    """The operators that have a kernel for "CPU" and for any of `keys`."""
    registered = _private("_C._dispatch_get_registrations_for_dispatch_key")
    has_kernel = _private("_C._dispatch_has_kernel_for_dispatch_key")
    for full_name in registered("CPU"):
        owner, _, name = full_name.partition("::")
        if owner == namespace and any(has_kernel(full_name, key) for key in keys):
            packet, _, overload = name.partition(".")
            yield getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def without_autocast() -> Any:
    return _private("_C._ExcludeDispatchKeyGuard")(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1))


def wrap_backward(wrap: Callable[[Any], Any]) -> None:
    """Covers `backward` and `grad`, on every thread."""
    torch.autograd._engine_run_backward = wrap(_private("autograd._engine_run_backward"))


def remember_factories() -> None:
    """`set_default_device` lists the factories on first use, and must list the real ones, not wrappers."""
    _private("_device_constructors", importlib.import_module("torch.utils._device"))()


def allow_on_lazy_parameters(method: Any) -> None:
    """They know the methods that they permit by identity."""
    _private("nn.parameter.UninitializedTensorMixin._allowed_methods").append(method)


def override_accelerator_hooks(hooks: dict[str, Any]) -> None:
    """Replace what `torch.accelerator` calls, so that it also works for those who imported it by name."""
    for name, hook in hooks.items():
        _private(f"_C._accelerator_{name}")
        setattr(torch._C, f"_accelerator_{name}", hook)


def wait_for_work(work: Any) -> None:
    """`work` is the handle that a c10d operator returns."""
    _private("_C._distributed_c10d.Work.unbox")(work).wait()
