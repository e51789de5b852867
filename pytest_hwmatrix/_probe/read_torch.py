"""Runs in a child: asks torch about the built-in backends, or about those of one vendor's package.

Each finding is sent as soon as it is known, so that a crash or a hang costs only the step in progress.
"""

import dataclasses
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
    """`job["indices"]` names the devices to check when an earlier child has already counted them."""
    torch.set_num_threads(1)
    if job["loader"] is None:
        build = build_facts()
        channel.send(event="build", build=build)
        backends = ["cpu", *filter(None, [build["backend"]]), *_other_accelerator()]
    else:
        channel.send(event="loading")
        before = set(vars(torch))
        try:
            load_package(job["loader"], job["backend"])
        except (Exception, SystemExit) as error:
            channel.send(event="import-error", error=describe_error(error))
            backends = []
        else:
            added = [name for name in vars(torch).keys() - before if _is_device_type(name)]
            backends = [job["backend"]] if job["backend"] else sorted(added)
    if job["indices"] is None:
        for backend in backends:
            _read_backend(channel, backend)
    elif backends:
        _check_devices(channel, job["backend"], job["indices"])
    channel.send(event="done")


def check_again(channel: Channel, job: Json) -> None:
    """Check that the runtime still has `job["count"]` devices, and that those of `job["indices"]` still compute."""
    torch.set_num_threads(1)
    backend = job["backend"]
    try:
        if job["loader"] is not None:
            load_package(job["loader"], backend)
        _start(backend)
        count = devices.device_count(backend)
    except (Exception, SystemExit) as error:
        if not (isinstance(error, Exception) and says_busy(error)):
            channel.send(event="runtime-error", error=describe_error(error))
    else:
        if count < job["count"]:
            channel.send(event="runtime-error", error=f"torch now counts {count} devices, where it had {job['count']}")
        else:
            _check_devices(channel, backend, job["indices"])
    channel.send(event="done")


def _other_accelerator() -> list[str]:
    """A backend beyond the table that is compiled in, or that registered without an entry point."""
    name = attempt(lambda: torch.accelerator.current_accelerator().type)
    return [name] if name and name not in BUILT_IN else []


def _is_device_type(name: str) -> bool:
    return hasattr(getattr(torch, name), "is_available") and attempt(lambda: torch.device(name)) is not None


def _read_backend(channel: Channel, backend: str) -> None:
    channel.send(event="counting", backend=backend)
    try:
        # `is_available` hides the runtime's error. And until the runtime starts, the count is a management
        # library's, which knows neither MIG slices nor every mask.
        _start(backend)
        count, error = devices.device_count(backend), None
    except Exception as raised:
        count, error = 0, describe_error(raised)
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


def _start(backend: str) -> None:
    initialise: Any = getattr(devices.device_module(backend), "init", None)
    if backend in BUILT_IN and initialise is not None:
        initialise()


def _check_devices(channel: Channel, backend: str, indices: list[int]) -> None:
    for index in indices:
        channel.send(event="checking", backend=backend, index=index)
        name = vendor_of(backend).own_device_string(index)
        own_index = vendor_of(backend).own_index(index)
        device = dataclasses.replace(describe_device(backend, own_index), index=index)
        channel.send(event="checking", backend=backend, index=index, device=encode(device))
        try:
            devices.check_arithmetic(name)
            dtypes = read_dtypes(backend, name, device.arch)
            devices.check_arithmetic(name)  # or a device that died meanwhile would merely lack some dtypes
            device = dataclasses.replace(device, dtypes=FrozenDict(dtypes))
        except Exception as error:
            device = dataclasses.replace(device, problem=describe_error(error), busy=devices.says_busy(error))
        channel.send(event="device", backend=backend, device=encode(device))


def build_facts() -> Json:
    backend = next((name for name in BUILT_IN if attempt(partial(vendor_of(name).is_built_into, torch))), None)
    gpu_build = backend is not None and "nccl" in spec_of(backend).versions
    nccl = attempt(lambda: ".".join(map(str, torch.cuda.nccl.version()[:3]))) if gpu_build else None
    return {
        "backend": backend,
        "archs": (attempt(lambda: list(torch.cuda.get_arch_list())) if gpu_build else None) or [],
        "host_collectives": _host_collectives(),
        "versions": {
            "torch": str(torch.__version__),
            "cuda": getattr(torch.version, "cuda", None),
            "hip": getattr(torch.version, "hip", None),
            "nccl": nccl,
        },
    }


def _host_collectives() -> list[str]:
    distributed = torch.distributed
    return list(filter(distributed.is_backend_available, ("gloo", "mpi", "ucc"))) if distributed.is_available() else []


def collective_of(backend: str) -> str | None:
    """The torch.distributed backend for these devices, if this installation has it."""
    distributed = torch.distributed
    if (backend in BUILT_IN and spec_of(backend).collective is None) or not distributed.is_available():
        return None
    name = spec_of(backend).collective or distributed.Backend.default_device_backend_map.get(backend)
    return str(name) if name and attempt(lambda: distributed.is_backend_available(name)) else None


def peer_pairs(backend: str, indices: list[int]) -> list[tuple[int, int]] | None:
    can_access = getattr(device_module(backend), "can_device_access_peer", None)
    if can_access is None:
        return None
    pairs = [(one, other) for one in indices for other in indices if one < other]
    return attempt(lambda: [pair for pair in pairs if can_access(*pair) and can_access(*pair[::-1])])


def describe_device(backend: str, index: int) -> Device:
    module, vendor = device_module(backend), vendor_of(backend)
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
    return uuid if uuid.strip("0-") and uuid != placeholder else None  # all zeros means that the runtime has none


def _memory(module: Any, properties: Any, index: int) -> int:
    return int(getattr(properties, "total_memory", None) or module.mem_get_info(index)[1])


def _pci_address(properties: Any) -> str:
    return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"


class _NarrowedError(Exception):
    """The result is what a narrower dtype might give."""


def read_dtypes(backend: str, device: str, arch: str | None) -> dict[str, str]:
    """Raises what the device does, unless that is a refusal of the dtype."""
    vendor, support = vendor_of(backend), {}
    for name in DTYPES:
        is_expected = name in vendor.always_has or (name in vendor.may_emulate and bool(vendor.is_native(name, arch)))
        try:
            _compute_in(name, device)
        except Exception as error:
            if not _is_refusal(error, is_expected=is_expected):
                raise
            support[name] = UNSUPPORTED
        else:
            support[name] = _level(backend, name, arch)
    return support


def _is_refusal(error: Exception, *, is_expected: bool) -> bool:
    if isinstance(error, TypeError | NotImplementedError):
        return True
    is_fault = isinstance(error, ArithmeticError | torch.AcceleratorError) or says_busy(error)
    # Most vendors refuse a dtype with a plain RuntimeError, or narrow it without a word.
    return not (is_expected or is_fault)


def _level(backend: str, name: str, arch: str | None) -> str:
    vendor, api = vendor_of(backend), device_module(backend)
    return vendor.support(name, arch, lambda: attempt(lambda: vendor.runtime_says_native(api, name)))


def _compute_in(name: str, device: str) -> None:
    dtype = getattr(torch, name)
    if name in FLOAT8:  # these have no elementwise kernels anywhere, only casts and matrix products
        result, expected = torch.tensor([1.5]).to(device).to(dtype).to(torch.float32), 1.5
    else:
        value = True if name == "bool" else _TELLING_VALUES.get(name, 3)
        operand = torch.tensor([value], dtype=dtype).to(device)
        result, expected = operand + operand, True if name == "bool" else 2 * value
        # Ascend adds in float64, but a cast to it gives float32.
        if result.dtype != dtype or (name in _TELLING_VALUES and torch.ones(1).to(device).to(dtype).dtype != dtype):
            raise _NarrowedError(f"{name} came out as another dtype")
    if (found := result.cpu().item()) != expected:
        kind = _NarrowedError if name in _TELLING_VALUES else ArithmeticError
        raise kind(f"in {name}, a result came out as {found}, not {expected}")
