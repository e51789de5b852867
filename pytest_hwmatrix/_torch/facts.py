"""What torch knows about its own build and about a device. A fact that can't be read is None."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._torch.devices import device_module

T = TypeVar("T")


def attempt(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except Exception:
        return None


def built_in_backend() -> str | None:
    """Decided by the build, since ROCm and vendors' shims also answer as `torch.cuda`."""
    if getattr(torch.version, "hip", None):
        return "rocm"
    if getattr(torch.version, "cuda", None):
        return "cuda"
    if getattr(torch.version, "xpu", None) or attempt(lambda: torch.xpu.is_available()):
        return "xpu"
    return "mps" if attempt(lambda: torch.backends.mps.is_built()) else None


def build_facts() -> Json:
    backend = built_in_backend()
    gpu_build = backend in ("cuda", "rocm")
    nccl = attempt(lambda: ".".join(map(str, torch.cuda.nccl.version()[:3]))) if gpu_build else None
    return {
        "backend": backend,
        "archs": (attempt(lambda: list(torch.cuda.get_arch_list())) if gpu_build else None) or [],
        "versions": {
            "torch": str(torch.__version__),
            "cuda": getattr(torch.version, "cuda", None),
            "hip": getattr(torch.version, "hip", None),
            "nccl": nccl,
        },
    }


def collective_of(backend: str) -> str | None:
    """The torch.distributed backend for these devices, if this installation has it."""
    distributed = torch.distributed
    if backend == "mps" or not distributed.is_available():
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
    describe = {"cpu": _describe_cpu, "mps": _describe_mps, "hpu": _describe_hpu}.get(backend)
    if describe is None or spec_of(backend) is not BACKENDS[backend]:  # a simulated hpu is no Gaudi
        return _describe_by_properties(backend, index)
    return describe(index)


def _describe_cpu(index: int) -> Device:
    capabilities = attempt(lambda: torch.cpu.get_capabilities()) or {}
    return Device(
        index=index,
        name=capabilities.get("cpu_name") or "CPU",
        arch=capabilities.get("architecture"),
        memory_bytes=host_memory(),
    )


def host_memory() -> int | None:
    if sys.platform == "win32":
        return None
    return attempt(lambda: os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def _describe_mps(index: int) -> Device:
    name = attempt(lambda: str(torch.backends.mps.get_name()))
    return Device(
        index=index, name=name, arch=name, memory_bytes=attempt(lambda: int(torch.mps.recommended_max_memory()))
    )


def _describe_hpu(index: int) -> Device:
    """Gaudi's properties are one string of key=value pairs."""
    text = attempt(lambda: str(torch.hpu.get_device_properties(index))) or ""
    fields = dict(re.findall(r"(\w+)\s*=\s*([^\s,;()]+)", text))
    return Device(
        index=index,
        name=attempt(lambda: str(torch.hpu.get_device_name(index))) or None,
        memory_bytes=attempt(lambda: int(fields["dramSize"], 0)) or None,
        arch=fields.get("device_type"),
    )


def _describe_by_properties(backend: str, index: int) -> Device:
    module = device_module(backend)
    properties = attempt(lambda: module.get_device_properties(index))
    name = attempt(lambda: str(properties.name)) if properties is not None else None
    name = name or attempt(lambda: str(module.get_device_name(index)))
    return Device(
        index=index,
        name=name,
        uuid=attempt(lambda: _uuid(properties)),
        memory_bytes=attempt(lambda: _memory(module, properties, index)) or None,
        arch=attempt(lambda: _architecture(backend, properties, name)),
        pci_address=attempt(lambda: _pci_address(properties)),
    )


def _uuid(properties: Any) -> str | None:
    uuid = "" if properties.uuid is None else str(properties.uuid)
    return uuid if uuid.strip("0-") else None  # all zeros means that the runtime has none


def _memory(module: Any, properties: Any, index: int) -> int:
    return int(getattr(properties, "total_memory", None) or module.mem_get_info(index)[1])


def _pci_address(properties: Any) -> str:
    return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"


def _architecture(backend: str, properties: Any, name: str | None) -> str | None:
    if backend == "rocm":
        return str(properties.gcnArchName).split(":")[0]  # major and minor only mimic CUDA's
    if backend == "xpu":
        return str(properties.architecture)
    if backend == "tpu" and name and name.startswith("TPU"):
        return name.removeprefix("TPU").strip()
    if backend == "npu" and hasattr(properties, "major"):
        return name  # major and minor exist but are None; the name is the chip's model
    return f"{int(properties.major)}.{int(properties.minor)}"
