"""Runs in a child: asks torch about the built-in backends, or about those of one vendor's package.

Each finding is sent as soon as it is known, so that a crash or a hang costs only the step in progress.
"""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pytest_hwmatrix._model.backends import BUILT_IN, spec_of
from pytest_hwmatrix._model.codec import FrozenDict, Json, encode
from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._model.needs import DTYPES, FLOAT8, UNSUPPORTED
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._process.channel import Channel
from pytest_hwmatrix._torch import devices
from pytest_hwmatrix._torch.devices import attempt, device_module, load_package, says_busy
from pytest_hwmatrix._vendors.lookup import vendor_of

# Doubling these is exact in the dtype itself, and wrong in the next narrower one.
_TELLING_VALUES: dict[str, Any] = {"float64": 1 + 2**-40, "complex128": 1 + 2**-40, "int64": 2**40 + 1}


def main(channel: Channel, job: Json) -> None:
    """Count and check the devices of the package `job["loader"]`, or else those of the built-in backends.

    If an earlier child has already counted them, `job["indices"]` names the devices to check.
    """
    torch.set_num_threads(1)
    if job["loader"] is None:
        backends = _built_in_backends(channel)
    else:
        backends = _load_backends(channel, job["loader"], job["backend"])
    if job["indices"] is None:
        for backend in backends:
            _read_backend(channel, backend)
    elif backends:
        _check_devices(channel, job["backend"], job["indices"])
    channel.send(event="done")


def _built_in_backends(channel: Channel) -> list[str]:
    """Send the facts of this build of torch, and list the backends that it has without any package."""
    build = _build_facts()
    channel.send(event="build", build=build)
    backends = ["cpu"]
    if build["backend"]:
        backends.append(build["backend"])
    # A backend beyond the table may be compiled in, or have registered without an entry point.
    accelerator = attempt(lambda: torch.accelerator.current_accelerator().type)
    if accelerator and accelerator not in BUILT_IN:
        backends.append(accelerator)
    return backends


def _load_backends(channel: Channel, loader: str, backend: str | None) -> list[str]:
    """Load a vendor's package, and list its backends. `backend` is its only one, if that is known beforehand."""
    channel.send(event="loading")
    names_before = set(vars(torch))
    try:
        load_package(loader, backend)
    except (Exception, SystemExit) as error:
        channel.send(event="import-error", error=describe_error(error))
        return []
    new_names = vars(torch).keys() - names_before
    registered = sorted(filter(_is_device_type, new_names))
    return [backend] if backend else registered


def check_again(channel: Channel, job: Json) -> None:
    """Check that the runtime still has `job["count"]` devices, and that those of `job["indices"]` still compute."""
    torch.set_num_threads(1)
    backend = job["backend"]
    try:
        if job["loader"] is not None:
            load_package(job["loader"], backend)
        _start_runtime(backend)
        count = devices.device_count(backend)
    except (Exception, SystemExit) as error:
        is_busy = isinstance(error, Exception) and says_busy(error)
        if not is_busy:
            channel.send(event="runtime-error", error=describe_error(error))
    else:
        if count < job["count"]:
            channel.send(event="runtime-error", error=f"torch now counts {count} devices, where it had {job['count']}")
        else:
            _check_devices(channel, backend, job["indices"])
    channel.send(event="done")


def _is_device_type(name: str) -> bool:
    return hasattr(getattr(torch, name), "is_available") and attempt(lambda: torch.device(name)) is not None


def _read_backend(channel: Channel, backend: str) -> None:
    """Count a backend's devices, check those that this process can use, and read their peer access."""
    channel.send(event="counting", backend=backend)
    try:
        # `is_available` hides the runtime's error. And until the runtime starts, the count is a management
        # library's, which knows neither MIG slices nor every mask.
        _start_runtime(backend)
        count = devices.device_count(backend)
        error = None
    except Exception as raised:
        count = 0
        error = describe_error(raised)
    channel.send(
        event="counted",
        backend=backend,
        count=count,
        error=error,
        registered=devices.device_module(backend) is not None,
        collective=attempt(lambda: collective_of(backend)),
    )
    _check_devices(channel, backend, vendor_of(backend).usable_without_binding(range(count)))
    if count > 1:
        channel.send(event="peers", backend=backend, pairs=peer_pairs(backend, list(range(count))))


def _start_runtime(backend: str) -> None:
    initialise: Any = getattr(devices.device_module(backend), "init", None)
    if backend in BUILT_IN and initialise is not None:
        initialise()


def _check_devices(channel: Channel, backend: str, indices: list[int]) -> None:
    """Describe each device, check that it computes, and find its dtypes."""
    for index in indices:
        channel.send(event="checking", backend=backend, index=index)
        name = vendor_of(backend).own_device_string(index)
        own_index = vendor_of(backend).own_index(index)
        device = dataclasses.replace(describe_device(backend, own_index), index=index)
        # The description is sent now, so that the parent has it even if the check crashes.
        channel.send(event="checking", backend=backend, index=index, device=encode(device))
        try:
            devices.check_arithmetic(name)
            dtypes = read_dtypes(backend, name, device.arch)
            devices.check_arithmetic(name)  # or a device that died meanwhile would merely lack some dtypes
            device = dataclasses.replace(device, dtypes=FrozenDict(dtypes))
        except Exception as error:
            device = dataclasses.replace(device, problem=describe_error(error), busy=devices.says_busy(error))
        channel.send(event="device", backend=backend, device=encode(device))


def _build_facts() -> Json:
    """Return this torch's own accelerator backend, its versions, and what it was compiled with."""
    backend = _built_in_accelerator()
    vendor = vendor_of(backend or "cpu")
    return {
        "backend": backend,
        "archs": attempt(lambda: vendor.compiled_archs(torch)) or [],
        "host_collectives": _host_collectives(),
        "versions": {
            "torch": str(torch.__version__),
            "cuda": getattr(torch.version, "cuda", None),
            "hip": getattr(torch.version, "hip", None),
            "nccl": attempt(lambda: vendor.nccl_version(torch)),
        },
    }


def _built_in_accelerator() -> str | None:
    for backend in BUILT_IN:
        if attempt(partial(vendor_of(backend).is_built_into, torch)):
            return backend
    return None


def _host_collectives() -> list[str]:
    """List this torch's collective libraries that belong to no one backend."""
    if not torch.distributed.is_available():
        return []
    return [name for name in ("gloo", "mpi", "ucc") if torch.distributed.is_backend_available(name)]


def collective_of(backend: str) -> str | None:
    """Return the torch.distributed backend for these devices, if this installation has it."""
    distributed = torch.distributed
    name = spec_of(backend).collective
    if name is None and backend in BUILT_IN:
        return None
    if not distributed.is_available():
        return None
    name = name or distributed.Backend.default_device_backend_map.get(backend)
    if name and attempt(lambda: distributed.is_backend_available(name)):
        return str(name)
    return None


def peer_pairs(backend: str, indices: list[int]) -> list[tuple[int, int]] | None:
    """List the pairs of devices that have peer access both ways. None if the runtime does not tell."""
    can_access = getattr(device_module(backend), "can_device_access_peer", None)
    if can_access is None:
        return None

    def are_peers(first: int, second: int) -> bool:
        return bool(can_access(first, second) and can_access(second, first))

    return attempt(lambda: [pair for pair in itertools.combinations(indices, 2) if are_peers(*pair)])


def describe_device(backend: str, index: int) -> Device:
    """Read a device's facts without computing on it. Each that can't be read is None."""
    module = device_module(backend)
    vendor = vendor_of(backend)
    properties: Any = attempt(lambda: module.get_device_properties(index))
    readers: dict[str, Callable[[], Any]] = {
        "name": lambda: str(getattr(properties, "name", None) or module.get_device_name(index)),
        "uuid": lambda: _uuid(properties, vendor.placeholder_uuid),
        "memory_bytes": lambda: _memory(module, properties, index),
        "arch": lambda: f"{int(properties.major)}.{int(properties.minor)}",
        "pci_address": lambda: _pci_address(properties),
        **vendor.facts(torch, index),
    }
    facts: dict[str, Any] = {name: attempt(read) or None for name, read in readers.items()}
    return Device(index=index, **facts)


def _uuid(properties: Any, placeholder: str | None) -> str | None:
    uuid = "" if properties.uuid is None else str(properties.uuid)
    # All zeros means that the runtime has none.
    if not uuid.strip("0-") or uuid == placeholder:
        return None
    return uuid


def _memory(module: Any, properties: Any, index: int) -> int:
    return int(getattr(properties, "total_memory", None) or module.mem_get_info(index)[1])


def _pci_address(properties: Any) -> str:
    return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"


class _NarrowedError(Exception):
    """The result is what a narrower dtype might give."""


def read_dtypes(backend: str, device: str, arch: str | None) -> dict[str, str]:
    """Compute in each dtype, and return how well the device supports it.

    This raises what the device does, unless that only rejects the dtype.
    """
    vendor = vendor_of(backend)
    support = {}
    for name in DTYPES:
        is_known_native = name in vendor.may_emulate and bool(vendor.is_native(name, arch))
        is_expected = name in vendor.always_has or is_known_native
        try:
            _compute_in(name, device)
        except Exception as error:
            if not _rejects_dtype(error, is_expected=is_expected):
                raise
            support[name] = UNSUPPORTED
        else:
            support[name] = _level_of_support(backend, name, arch)
    return support


def _rejects_dtype(error: Exception, *, is_expected: bool) -> bool:
    """Whether an error means that the device lacks a dtype, and not that it is faulty.

    `is_expected` is whether such a device is known to have the dtype.
    """
    if isinstance(error, TypeError | NotImplementedError):
        return True
    is_fault = isinstance(error, ArithmeticError | torch.AcceleratorError) or says_busy(error)
    # Most vendors reject a dtype with a plain RuntimeError, or narrow it without a word.
    return not (is_expected or is_fault)


def _level_of_support(backend: str, name: str, arch: str | None) -> str:
    """Say whether a dtype in which the device has computed is native or emulated, as far as that can be told."""
    vendor = vendor_of(backend)
    api = device_module(backend)

    def ask_runtime() -> bool | None:
        return attempt(lambda: vendor.runtime_says_native(api, name))

    return vendor.support(name, arch, ask_runtime)


def _compute_in(name: str, device: str) -> None:
    """Compute one value in the dtype of this name, and raise if it comes out wrong."""
    dtype = getattr(torch, name)
    if name in FLOAT8:  # these have no elementwise kernels anywhere, only casts and matrix products
        expected = 1.5
        result = torch.tensor([expected]).to(device).to(dtype).to(torch.float32)
    else:
        value = True if name == "bool" else _TELLING_VALUES.get(name, 3)
        expected = True if name == "bool" else 2 * value
        operand = torch.tensor([value], dtype=dtype).to(device)
        result = operand + operand
        if result.dtype != dtype or (name in _TELLING_VALUES and _cast_narrows(dtype, device)):
            raise _NarrowedError(f"{name} came out as another dtype")
    actual = result.cpu().item()
    if actual != expected:
        error_class = _NarrowedError if name in _TELLING_VALUES else ArithmeticError
        raise error_class(f"in {name}, a result came out as {actual}, not {expected}")


def _cast_narrows(dtype: Any, device: str) -> bool:
    """Whether a cast to a dtype gives another one. Ascend adds in float64, but a cast to it gives float32."""
    return bool(torch.ones(1).to(device).to(dtype).dtype != dtype)
