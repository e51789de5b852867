"""Runs in a child: reads AMD's cards and XGMI links through amdsmi."""

import itertools
from collections.abc import Callable
from typing import Any

import amdsmi

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.inventory import Card, Source
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._probe.readings import ManagedCard, ManagementReading, Pair
from pytest_hwmatrix._process.channel import Channel


def main(channel: Channel, _: None) -> None:
    channel.send(event="done", reading=encode(read()))


def read() -> ManagementReading:
    try:
        amdsmi.amdsmi_init()
        handles = amdsmi.amdsmi_get_processor_handles()
    except amdsmi.AmdSmiException as error:
        return ManagementReading(source=Source(state="failed", detail=describe_error(error)))
    return ManagementReading(
        source=Source(state="ok"),
        driver=_fact(lambda: str(amdsmi.amdsmi_get_gpu_driver_info(handles[0])["driver_version"])),
        cards=tuple(ManagedCard(card=_read_card(handle)) for handle in handles),
        pairs=tuple(
            Pair(cards=(i, j), kind=_link_kind(one, other))
            for (i, one), (j, other) in itertools.combinations(enumerate(handles), 2)
        ),
    )


def _fact(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:  # besides its own errors, amdsmi's functions and keys vary between releases
        return None


def _read_card(handle: Any) -> Card:
    return Card(
        vendor="amd",
        source="amdsmi",
        name=_fact(lambda: str(amdsmi.amdsmi_get_gpu_asic_info(handle)["market_name"])),
        uuid=_fact(lambda: str(amdsmi.amdsmi_get_gpu_device_uuid(handle))),
        pci_address=_fact(lambda: str(amdsmi.amdsmi_get_gpu_device_bdf(handle)).lower()),
    )


def _link_kind(one: Any, other: Any) -> str:
    """Compared by name, because the numbers have changed between releases."""
    found = _fact(lambda: amdsmi.amdsmi_topo_get_link_type(one, other)["type"])
    for namespace in ("amdsmi_wrapper", "AmdSmiLinkType", "AmdSmiIoLinkType"):
        for kind, name in _LINK_NAMES:
            value = getattr(getattr(amdsmi, namespace, None), name, None)
            if value is not None and found in (value, getattr(value, "value", value)):
                return kind
    return "unknown"


_LINK_NAMES = (
    ("xgmi", "AMDSMI_LINK_TYPE_XGMI"),
    ("pcie", "AMDSMI_LINK_TYPE_PCIE"),
    ("xgmi", "XGMI"),
    ("pcie", "PCIEXPRESS"),
)
