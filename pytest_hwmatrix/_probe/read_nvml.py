"""Runs in a child: reads NVIDIA's cards and links through NVML."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.inventory import Card, Source
from pytest_hwmatrix._probe.readings import ManagedCard, ManagementReading, Pair, Port
from pytest_hwmatrix._process.channel import Channel

# Our own integers: the bindings' NVML_P2P_CAPS_INDEX_READ is a tuple, and older ones lack several names.
_INVALID_ARGUMENT, _NOT_SUPPORTED, _GPU_IS_LOST = 2, 3, 15
_INIT_STATES: dict[int, Any] = {12: "missing", 9: "no-driver", 18: "mismatch"}
_P2P_INDEX_NVLINK = 2
_MAX_PORTS = 36
_UNCORRECTED, _SINCE_DRIVER_LOAD = 1, 0
_REMOTE_KINDS = {0: "gpu", 1: "cpu", 2: "switch"}
_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}
_FABRIC_STATES = {1: "not started", 2: "in progress"}


def main(channel: Channel, _: None) -> None:
    channel.send(event="done", reading=encode(read()))


def changeable_state(channel: Channel, _: None) -> None:
    """What can change at any time, and only NVML shows: the cards' modes and links. Quicker than `main`."""
    cards, links = [], []
    if _fact(lambda: pynvml.nvmlInit() or True):
        indices = range(_fact(pynvml.nvmlDeviceGetCount) or 0)
        found = (_fact(pynvml.nvmlDeviceGetHandleByIndex, index) for index in indices)
        handles = [handle for handle in found if handle is not None]
        cards = [_modes_of(handle) for handle in handles]
        ports = [_fact(lambda handle: list(_live_ports(handle)), handle) for handle in handles]
        linked = [handle for handle, live in zip(handles, ports, strict=True) if live]
        pairs = itertools.combinations(linked, 2)
        links = [ports, [_fact(pynvml.nvmlDeviceGetP2PStatus, *pair, _P2P_INDEX_NVLINK) for pair in pairs]]
    channel.send(cards=encode(cards), links=links)


def _modes_of(handle: Any) -> Card:
    mig = _fact(pynvml.nvmlDeviceGetMigMode, handle)
    return Card(
        vendor="nvidia",
        uuid=_fact(pynvml.nvmlDeviceGetUUID, handle),
        mig=mig and mig[0] == 1,
        compute_mode=_COMPUTE_MODES.get(_fact(pynvml.nvmlDeviceGetComputeMode, handle)),
        fabric=_fact(_read_fabric, handle),
    )


def read() -> ManagementReading:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return ManagementReading(source=Source(state=_INIT_STATES.get(error.value, "failed"), detail=str(error)))
    found = [_read_card(index) for index in range(count)]
    handles = [(index, handle) for index, (handle, _) in enumerate(found) if handle is not None]
    cuda = _fact(pynvml.nvmlSystemGetCudaDriverVersion)
    return ManagementReading(
        source=Source(state="ok"),
        driver=_fact(pynvml.nvmlSystemGetDriverVersion),
        driver_cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        cards=tuple(card for _, card in found),
        pairs=tuple(
            Pair(
                cards=(i, j),
                nvlink_status=_fact(pynvml.nvmlDeviceGetP2PStatus, one, other, _P2P_INDEX_NVLINK),
                path=_PATHS.get(_fact(pynvml.nvmlDeviceGetTopologyCommonAncestor, one, other)),
            )
            for (i, one), (j, other) in itertools.combinations(handles, 2)
        ),
    )


def _fact(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _address(info: Any) -> str | None:
    """In the form of sysfs. A switch may answer with all ones."""
    if info is None or info.domain == 0xFFFFFFFF:
        return None
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


def _read_card(index: int) -> tuple[Any, ManagedCard]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        return None, ManagedCard(card=Card(vendor="nvidia", source="nvml", problem=f"NVML says: {error}"))
    lost = []

    def fact(query: Callable[..., Any], *arguments: Any, unsupported: Any = None) -> Any:
        try:
            return query(handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value == _GPU_IS_LOST:
                lost.append(f"NVML says: {error}")
            return unsupported if error.value == _NOT_SUPPORTED else None
        except UnicodeDecodeError:  # seen for names under WSL
            return None

    ports = fact(_read_ports)
    memory = fact(pynvml.nvmlDeviceGetMemoryInfo)
    capability = fact(pynvml.nvmlDeviceGetCudaComputeCapability)
    mig = fact(pynvml.nvmlDeviceGetMigMode, unsupported=[0, 0])
    card = Card(
        vendor="nvidia",
        source="nvml",
        name=fact(pynvml.nvmlDeviceGetName),
        uuid=fact(pynvml.nvmlDeviceGetUUID),
        pci_address=_address(fact(pynvml.nvmlDeviceGetPciInfo)),
        memory_bytes=memory.total if memory else None,
        arch="{}.{}".format(*capability) if capability else None,
        mig=None if mig is None else mig[0] == 1,
        compute_mode=_COMPUTE_MODES.get(fact(pynvml.nvmlDeviceGetComputeMode)),
        nvlinks=None if ports is None else sum(port.remote_kind != "cpu" for port in ports),
        fabric=fact(_read_fabric),
        pcie_generation=fact(pynvml.nvmlDeviceGetMaxPcieLinkGeneration),
        pcie_width=fact(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
        pcie_max_width=fact(pynvml.nvmlDeviceGetMaxPcieLinkWidth),
        uncorrected_errors=fact(pynvml.nvmlDeviceGetTotalEccErrors, _UNCORRECTED, _SINCE_DRIVER_LOAD),
        problem=lost[0] if lost else None,
    )
    return (None if lost else handle), ManagedCard(card=card, ports=ports)


def _live_ports(handle: Any) -> Iterator[int]:
    for port in range(max(_MAX_PORTS, pynvml.NVML_NVLINK_MAX_LINKS)):  # they can have gaps
        try:
            if pynvml.nvmlDeviceGetNvLinkState(handle, port):
                yield port
        except pynvml.NVMLError as error:
            if error.value not in (_NOT_SUPPORTED, _INVALID_ARGUMENT):
                raise


def _read_ports(handle: Any) -> tuple[Port, ...]:
    ports = []
    for port in _live_ports(handle):
        kind = _REMOTE_KINDS.get(_fact(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, port))
        address = _address(_fact(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, port))
        ports.append(Port(remote_kind=kind, remote_address=address))
    return tuple(ports)


def _read_fabric(handle: Any) -> str | None:
    if not hasattr(pynvml, "nvmlDeviceGetGpuFabricInfoV"):
        return None
    info = pynvml.c_nvmlGpuFabricInfoV_t()
    pynvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info))
    state = info.state & 0xFF  # one byte in C, four in the bindings
    if state == 3:
        return "ready" if info.status == 0 else f"failed with status {info.status}"
    return _FABRIC_STATES.get(state)
