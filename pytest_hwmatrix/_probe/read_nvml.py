"""Runs in a child: reads NVIDIA's cards and links through NVML."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pynvml

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.inventory import Card, Source
from pytest_hwmatrix._probe.readings import ManagedCard, ManagementReading, Pair, Port
from pytest_hwmatrix._process.channel import Channel

# We spell out NVML's numbers, since the bindings' NVML_P2P_CAPS_INDEX_READ is a tuple, and older ones lack names.
_INVALID_ARGUMENT = 2
_NOT_SUPPORTED = 3
_GPU_IS_LOST = 15
_INIT_STATES: dict[int, Any] = {12: "missing", 9: "no-driver", 18: "mismatch"}
_P2P_INDEX_NVLINK = 2
_MAX_PORTS = 36
_UNCORRECTED = 1
_SINCE_DRIVER_LOAD = 0
_FABRIC_COMPLETED = 3
_REMOTE_KINDS = {0: "gpu", 1: "cpu", 2: "switch"}
_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}
_FABRIC_STATES = {1: "not started", 2: "in progress"}


def main(channel: Channel, _: None) -> None:
    """Send the reading to the parent."""
    channel.send(event="done", reading=encode(read()))


def changeable_state(channel: Channel, _: None) -> None:
    """Send what can change at any time, and only NVML shows: the cards' modes and links. It is quicker than `main`."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError, UnicodeDecodeError):
        channel.send(cards=[], links=[])
        return
    count = _fact(pynvml.nvmlDeviceGetCount) or 0
    handles = [_fact(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
    handles = [handle for handle in handles if handle is not None]
    cards = [_modes_of(handle) for handle in handles]
    live_ports = [_fact(_list_live_ports, handle) for handle in handles]
    linked = [handle for handle, ports in zip(handles, live_ports, strict=True) if ports]
    statuses = [_nvlink_status(first, second) for first, second in itertools.combinations(linked, 2)]
    channel.send(cards=encode(cards), links=[live_ports, statuses])


def _list_live_ports(handle: Any) -> list[int]:
    return list(_live_ports(handle))


def _nvlink_status(first: Any, second: Any) -> Any:
    """Return NVML's status of peer access over NVLink between the cards that have these handles."""
    return _fact(pynvml.nvmlDeviceGetP2PStatus, first, second, _P2P_INDEX_NVLINK)


def _modes_of(handle: Any) -> Card:
    """Read only a card's UUID and modes."""
    mig = _fact(pynvml.nvmlDeviceGetMigMode, handle)
    return Card(
        vendor="nvidia",
        uuid=_fact(pynvml.nvmlDeviceGetUUID, handle),
        mig=mig and mig[0] == 1,
        compute_mode=_COMPUTE_MODES.get(_fact(pynvml.nvmlDeviceGetComputeMode, handle)),
        fabric=_fact(_read_fabric, handle),
    )


def read() -> ManagementReading:
    """Read the driver, the cards and their links, or else why NVML does not work."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        state = _INIT_STATES.get(error.value, "failed")
        return ManagementReading(source=Source(state=state, detail=str(error)))
    cards = [_read_card(index) for index in range(count)]
    handles = {index: card.handle for index, card in enumerate(cards) if card.handle is not None}
    pairs = []
    for first, second in itertools.combinations(handles, 2):
        status = _nvlink_status(handles[first], handles[second])
        ancestor = _fact(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[first], handles[second])
        pairs.append(Pair(cards=(first, second), nvlink_status=status, path=_PATHS.get(ancestor)))
    cuda = _fact(pynvml.nvmlSystemGetCudaDriverVersion)
    return ManagementReading(
        source=Source(state="ok"),
        driver=_fact(pynvml.nvmlSystemGetDriverVersion),
        driver_cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        cards=tuple(card.reading for card in cards),
        pairs=tuple(pairs),
    )


def _fact(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return the answer to a query, or None if NVML can't give one."""
    try:
        return query(*arguments)
    except (pynvml.NVMLError, UnicodeDecodeError):
        return None


def _address(info: Any) -> str | None:
    """Return a PCI address in the form of sysfs, if there is one. A switch may answer with all ones."""
    if info is None or info.domain == 0xFFFFFFFF:
        return None
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


class _CardWithHandle(NamedTuple):
    """A card's reading, and NVML's handle for further queries, which is None if the card is lost."""

    reading: ManagedCard
    handle: Any


def _read_card(index: int) -> _CardWithHandle:
    """Read all facts of the card that NVML numbers so. A card that is lost gets a `problem`."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        unreachable = Card(vendor="nvidia", source="nvml", problem=f"NVML says: {error}")
        return _CardWithHandle(ManagedCard(card=unreachable), handle=None)
    signs_of_loss = []

    def fact(query: Callable[..., Any], *arguments: Any, unsupported: Any = None) -> Any:
        try:
            return query(handle, *arguments)
        except pynvml.NVMLError as error:
            if error.value == _GPU_IS_LOST:
                signs_of_loss.append(f"NVML says: {error}")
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
        problem=signs_of_loss[0] if signs_of_loss else None,
    )
    return _CardWithHandle(ManagedCard(card=card, ports=ports), handle=None if signs_of_loss else handle)


def _live_ports(handle: Any) -> Iterator[int]:
    """Yield the numbers of a card's NVLink ports that are up."""
    for port in range(max(_MAX_PORTS, pynvml.NVML_NVLINK_MAX_LINKS)):  # their numbers can have gaps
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
    """Return the state of a card's switch fabric, as `Card.fabric` words it. Most cards have none."""
    if not hasattr(pynvml, "nvmlDeviceGetGpuFabricInfoV"):
        return None
    info = pynvml.c_nvmlGpuFabricInfoV_t()
    pynvml.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info))
    state = info.state & 0xFF  # one byte in C, four in the bindings
    if state == _FABRIC_COMPLETED:
        return "ready" if info.status == 0 else f"failed with status {info.status}"
    return _FABRIC_STATES.get(state)
