"""Machines to plan against: the descriptions that ship with the package, and users' recordings."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pytest_hwmatrix._model import dtypes
from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._model.codec import FrozenDict, decode
from pytest_hwmatrix._model.documents import parse_document, read_bytes
from pytest_hwmatrix._model.errors import InputError, did_you_mean
from pytest_hwmatrix._model.inventory import SCHEMA, Backend, Card, Device, Inventory, Link

_GIB = 1 << 30
_RECORDING = "an inventory from `hwmatrix show --json`"
_FP8 = ("float8_e4m3fn", "float8_e5m2")
_WIDE = ("float64", "complex128")


class _Machine(NamedTuple):
    summary: str
    backend: str
    cards: int = 0
    model: str = ""
    memory_gib: float = 0
    arch: str | None = None
    #: How many fast links join two cards.
    links: Callable[[int, int], int] = lambda one, other: 0
    switched: bool = False
    peer_access: bool = True
    native: tuple[str, ...] = ("bfloat16",)
    emulated: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()


def _cube_mesh(one: int, other: int) -> int:
    """Two fully linked groups of four, and each GPU linked to its twin in the other group."""
    if one // 4 == other // 4:
        return 2 if (one % 4, other % 4) in ((0, 3), (1, 2), (2, 3)) else 1
    return 0 if other - one != 4 else 2 if one < 2 else 1


_BEFORE_AMPERE = ("bfloat16", *_FP8)
_MACHINES = {
    "cpu": _Machine("no accelerator", "cpu"),
    "t4": _Machine("one NVIDIA T4", "cuda", 1, "Tesla T4", 14.5, "7.5", native=(), emulated=_BEFORE_AMPERE),
    "rtx4090x2": _Machine(
        "2 NVIDIA RTX 4090 on PCIe, without peer access",
        "cuda",
        2,
        "NVIDIA GeForce RTX 4090",
        23.5,
        "8.9",
        peer_access=False,
        native=("bfloat16", *_FP8),
    ),
    "rtx3090x4-bridged": _Machine(
        "4 NVIDIA RTX 3090 in bridged pairs, 0-2 and 1-3",
        "cuda",
        4,
        "NVIDIA GeForce RTX 3090",
        23.5,
        "8.6",
        links=lambda one, other: 4 * (other - one == 2),
        peer_access=False,
        emulated=_FP8,
    ),
    "dgx1-v100x8": _Machine(
        "8 NVIDIA V100 in a DGX-1 mesh, fully linked in fours",
        "cuda",
        8,
        "Tesla V100-SXM2-32GB",
        31.7,
        "7.0",
        links=_cube_mesh,
        peer_access=False,
        native=(),
        emulated=_BEFORE_AMPERE,
    ),
    "a100x8": _Machine(
        "8 NVIDIA A100 on a switch",
        "cuda",
        8,
        "NVIDIA A100-SXM4-80GB",
        79.2,
        "8.0",
        links=lambda one, other: 12,
        switched=True,
        emulated=_FP8,
    ),
    "h100x8": _Machine(
        "8 NVIDIA H100 on a switch",
        "cuda",
        8,
        "NVIDIA H100 80GB HBM3",
        79.2,
        "9.0",
        links=lambda one, other: 18,
        switched=True,
        native=("bfloat16", *_FP8),
    ),
    "mi300x8": _Machine(
        "8 AMD MI300X joined by XGMI",
        "rocm",
        8,
        "AMD Instinct MI300X",
        191.9,
        "gfx942",
        links=lambda one, other: 1,
        native=("bfloat16", "float8_e4m3fnuz", "float8_e5m2fnuz"),
    ),
    "intel-max1100": _Machine("one Intel Data Center GPU Max 1100", "xpu", 1, "Intel Data Center GPU Max 1100", 48),
    "ascend910bx8": _Machine("8 Huawei Ascend 910B", "npu", 8, "Ascend910B2", 60.9, "Ascend910B2", lacks=_WIDE),
    "gaudi2x8": _Machine("8 Intel Gaudi 2", "hpu", 8, "GAUDI2", 94.6, lacks=(*_WIDE, "int64")),
    "apple-m2": _Machine("Apple M2 with 16 GB", "mps", 1, "Apple M2", 10.6, "Apple M2", lacks=(*_WIDE, *dtypes.FLOAT8)),
}
_SOFTWARE: dict[str, tuple[str, dict[str, str]]] = {
    "cuda": ("CUDA", {"cuda": "12.6", "nccl": "2.29.3", "driver": "580.65.06", "driver_cuda": "13.0"}),
    "rocm": ("ROCm", {"hip": "7.0", "nccl": "2.26.6"}),
    "xpu": ("XPU", {}),
    "mps": ("macOS", {}),
}


@functools.cache
def shipped_machines() -> dict[str, Inventory]:
    return {name: _build(machine) for name, machine in _MACHINES.items()}


def load_machine(name_or_path: str, folder: Path) -> Inventory:
    """As evidence, the result is always `planned`."""
    path = folder / os.path.expanduser(name_or_path)
    if name_or_path.lower() in _MACHINES and not os.path.isfile(path):
        return shipped_machines()[name_or_path.lower()]
    if not os.path.exists(path):
        raise InputError(
            f"--hw-plan={name_or_path} is neither a file nor a shipped machine; "
            f"{did_you_mean(name_or_path, list(_MACHINES))} `hwmatrix machines` lists them."
        )
    document = parse_document(read_bytes(path), path, _RECORDING, SCHEMA)
    try:
        inventory = decode(Inventory, document)
        for name, backend in inventory.backends.items():
            if backend.status == "available" and not backend.devices:
                raise InputError(f"backends.{name} is available, but lists no devices")
    except InputError as error:
        raise InputError(f"{path} is not {_RECORDING}: {error}.") from None
    return dataclasses.replace(inventory, evidence="planned", description=inventory.description or f"from {path.name}")


def _dtypes(machine: _Machine) -> FrozenDict[str]:
    """What is not known for certain is left out, and so is unknown."""
    plain = [name for name in dtypes.DTYPES if name not in ("bfloat16", *dtypes.FLOAT8)]
    return FrozenDict(
        dict.fromkeys((*plain, *machine.native), dtypes.NATIVE)
        | dict.fromkeys(machine.emulated, dtypes.EMULATED)
        | dict.fromkeys(machine.lacks, dtypes.UNSUPPORTED)
    )


def _build(machine: _Machine) -> Inventory:
    spec = BACKENDS[machine.backend]
    memory = int(machine.memory_gib * _GIB)
    pairs = list(itertools.combinations(range(machine.cards), 2))
    backends = {
        name: Backend(
            status="absent", reason=f"this machine has no {other.hardware}", device_string=other.device_string
        )
        for name, other in BACKENDS.items()
    }
    host = Device(index=0, name="CPU", dtypes=FrozenDict(dict.fromkeys(dtypes.DTYPES, dtypes.SUPPORTED)))
    backends["cpu"] = Backend(status="available", device_string="cpu", devices=(host,), collective="gloo")
    if machine.cards:
        device = Device(index=0, name=machine.model, memory_bytes=memory, arch=machine.arch, dtypes=_dtypes(machine))
        backends[spec.name] = Backend(
            status="available",
            device_string=spec.device_string,
            devices=tuple(
                dataclasses.replace(device, index=index, card=index if spec.vendor else None)
                for index in range(machine.cards)
            ),
            collective=spec.collective,
            peers=tuple(pair for pair in pairs if machine.peer_access or machine.links(*pair)),
        )
    build, versions = _SOFTWARE.get(spec.name, ("CPU", {}))
    card = Card(vendor=spec.vendor or "", name=machine.model, memory_bytes=memory, arch=machine.arch)
    return Inventory(
        evidence="planned",
        description=f"{machine.summary} (constructed from published facts, not recorded)",
        platform="darwin" if spec.name == "mps" else "linux",
        backends=FrozenDict(backends),
        cards=(card,) * machine.cards if spec.vendor else (),
        links=tuple(_link(machine, pair) for pair in pairs),
        versions=FrozenDict({"torch": "2.13.0", **versions}),
        torch_build=build,
    )


def _link(machine: _Machine, pair: tuple[int, int]) -> Link:
    count = machine.links(*pair)
    if machine.backend == "cuda":
        return Link(cards=pair, kind="nvlink" if count else "pcie", count=count or None, switched=machine.switched)
    return Link(cards=pair, kind="xgmi" if count else "unknown")
