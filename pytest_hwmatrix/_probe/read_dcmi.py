"""Runs in a child: reads Huawei's chips and HCCS links through DCMI, which has no Python package."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.inventory import Card, Source
from pytest_hwmatrix._probe.readings import ManagedCard, ManagementReading, Pair
from pytest_hwmatrix._process.channel import Channel

_PLACES = ("libdcmi.so", "/usr/local/dcmi/libdcmi.so", "/usr/local/Ascend/driver/lib64/driver/libdcmi.so")
_MAX_CARDS = 64
# DCMI_TOPO_TYPE_*. HCCS goes straight to the other chip (3), or through a switch (7).
_FAST = {3: "hccs", 6: "sio", 7: "hccs"}
_PCIE_PATHS = {1: "SYS", 2: "PHB", 4: "PXB", 5: "PIX"}

#: A card's id, and the chip's number on it.
_Chip = tuple[int, int]


class _PcieInfo(ctypes.Structure):
    _fields_ = (
        ("ids", ctypes.c_uint * 4),
        *((name, ctypes.c_uint) for name in ("domain", "bus", "device", "function")),
        ("reserved", ctypes.c_ubyte * 32),
    )


def main(channel: Channel, _: None) -> None:
    channel.send(event="done", reading=encode(read()))


def read() -> ManagementReading:
    dcmi = next(_libraries(), None)
    if dcmi is None:
        return ManagementReading(source=Source(state="missing", detail=f"{_PLACES[0]} could not be loaded"))
    # Only the links depend on it, and it refuses on healthy machines, such as when another container has the cards.
    if status := dcmi.dcmi_init():
        return ManagementReading(source=Source(state="missing", detail=f"dcmi_init returned {status}"))
    chips = list(_chips(dcmi))
    return ManagementReading(
        source=Source(state="ok"),
        cards=tuple(ManagedCard(card=_card(dcmi, chip)) for chip in chips),
        pairs=tuple(_pair(dcmi, chips, i, j) for i, j in itertools.combinations(range(len(chips)), 2)),
    )


def _libraries() -> Iterator[ctypes.CDLL]:
    for place in _PLACES:
        with contextlib.suppress(OSError):
            yield ctypes.CDLL(place)


def _ask(dcmi: ctypes.CDLL, function: str, *arguments: object) -> bool:
    """Whether it answered. Older drivers lack some functions, and some chips refuse them."""
    return hasattr(dcmi, function) and getattr(dcmi, function)(*arguments) == 0


def _chips(dcmi: ctypes.CDLL) -> Iterator[_Chip]:
    count, cards = ctypes.c_int(), (ctypes.c_int * _MAX_CARDS)()
    if not _ask(dcmi, "dcmi_get_card_list", ctypes.byref(count), cards, _MAX_CARDS):
        return
    for card in cards[: count.value]:
        chips, controller, processor = (ctypes.c_int() for _ in range(3))
        if _ask(dcmi, "dcmi_get_device_id_in_card", card, *map(ctypes.byref, (chips, controller, processor))):
            yield from ((card, chip) for chip in range(chips.value))


def _card(dcmi: ctypes.CDLL, chip: _Chip) -> Card:
    info = _PcieInfo()
    has_address = _ask(dcmi, "dcmi_get_device_pcie_info_v2", *chip, ctypes.byref(info))
    address = f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.{info.function:x}"
    return Card(vendor="huawei", source="dcmi", pci_address=address if has_address else None)


def _pair(dcmi: ctypes.CDLL, chips: list[_Chip], one: int, other: int) -> Pair:
    code = ctypes.c_int()
    if not _ask(dcmi, "dcmi_get_topo_info_by_device_id", *chips[one], *chips[other], ctypes.byref(code)):
        return Pair(cards=(one, other), kind="unknown")
    path = _PCIE_PATHS.get(code.value)
    return Pair(cards=(one, other), kind="pcie" if path else _FAST.get(code.value, "unknown"), path=path)
