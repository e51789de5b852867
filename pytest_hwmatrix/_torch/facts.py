"""What torch knows about its own build and about a device. A fact that can't be read is None."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from pytest_hwmatrix._model.backends import BUILT_IN, spec_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import IncompatibleError
from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._torch.devices import device_module
from pytest_hwmatrix._vendors.base import vendor_of

T = TypeVar("T")


def attempt(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except IncompatibleError:
        raise
    except Exception:
        return None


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
