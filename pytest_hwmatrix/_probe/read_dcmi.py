"""Runs in a child: reads Huawei's chips and HCCS links through DCMI, which has no Python package."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.inventory import Card, Source
from pytest_hwmatrix._probe.readings import ManagedCard, ManagementReading, Pair
from pytest_hwmatrix._process.channel import Channel

_PLACES = ("libdcmi.so", "/usr/local/dcmi/libdcmi.so", "/usr/local/Ascend/driver/lib64/driver/libdcmi.so")
_MAX_CARDS = 64
# The keys are the values of DCMI_TOPO_TYPE_*. HCCS goes straight to the other chip (3), or through a switch (7).
_FAST = {3: "hccs", 6: "sio", 7: "hccs"}
_PCIE_PATHS = {1: "SYS", 2: "PHB", 4: "PXB", 5: "PIX"}


class _Chip(NamedTuple):
    """A chip, by the two arguments with which DCMI's functions name it."""

    card_id: int
    number_on_card: int


class _PcieInfo(ctypes.Structure):
    """The struct that `dcmi_get_device_pcie_info_v2` fills."""

    _fields_ = (
        ("ids", ctypes.c_uint * 4),
        *((name, ctypes.c_uint) for name in ("domain", "bus", "device", "function")),
        ("reserved", ctypes.c_ubyte * 32),
    )


def main(channel: Channel, _: None) -> None:
    """Send the reading to the parent."""
    channel.send(event="done", reading=encode(read()))


def read() -> ManagementReading:
    """Read the chips and their links, or else why DCMI does not work."""
    dcmi = next(_libraries(), None)
    if dcmi is None:
        return ManagementReading(source=Source(state="missing", detail=f"{_PLACES[0]} could not be loaded"))
    status = dcmi.dcmi_init()
    if status:
        # This is no fault. Only the links depend on DCMI, and it fails on healthy machines too, such as when another
        # container has the cards.
        return ManagementReading(source=Source(state="missing", detail=f"dcmi_init returned {status}"))
    chips = list(_chips(dcmi))
    return ManagementReading(
        source=Source(state="ok"),
        cards=tuple(ManagedCard(card=_card(dcmi, chip)) for chip in chips),
        pairs=tuple(_pair(dcmi, chips, *positions) for positions in itertools.combinations(range(len(chips)), 2)),
    )


def _libraries() -> Iterator[ctypes.CDLL]:
    for place in _PLACES:
        with contextlib.suppress(OSError):
            yield ctypes.CDLL(place)


def _ask(dcmi: ctypes.CDLL, function: str, *arguments: object) -> bool:
    """Call a function, and return whether it succeeded. Older drivers lack some, and some chips reject them."""
    return hasattr(dcmi, function) and getattr(dcmi, function)(*arguments) == 0


def _chips(dcmi: ctypes.CDLL) -> Iterator[_Chip]:
    """Yield the chips that compute, card by card."""
    card_count = ctypes.c_int()
    card_ids = (ctypes.c_int * _MAX_CARDS)()
    if not _ask(dcmi, "dcmi_get_card_list", ctypes.byref(card_count), card_ids, _MAX_CARDS):
        return
    for card_id in card_ids[: card_count.value]:
        chip_count = ctypes.c_int()
        controller_id = ctypes.c_int()
        processor_id = ctypes.c_int()
        outputs = map(ctypes.byref, (chip_count, controller_id, processor_id))
        if _ask(dcmi, "dcmi_get_device_id_in_card", card_id, *outputs):
            for number in range(chip_count.value):
                yield _Chip(card_id, number)


def _card(dcmi: ctypes.CDLL, chip: _Chip) -> Card:
    info = _PcieInfo()
    has_address = _ask(dcmi, "dcmi_get_device_pcie_info_v2", *chip, ctypes.byref(info))
    address = f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.{info.function:x}"
    return Card(vendor="huawei", source="dcmi", pci_address=address if has_address else None)


def _pair(dcmi: ctypes.CDLL, chips: list[_Chip], first: int, second: int) -> Pair:
    """Read the link between the chips at these two positions."""
    code = ctypes.c_int()
    if not _ask(dcmi, "dcmi_get_topo_info_by_device_id", *chips[first], *chips[second], ctypes.byref(code)):
        return Pair(cards=(first, second), kind="unknown")
    path = _PCIE_PATHS.get(code.value)
    kind = "pcie" if path else _FAST.get(code.value, "unknown")
    return Pair(cards=(first, second), kind=kind, path=path)
