"""Runs in a child: reads AMD's cards and XGMI links through amdsmi."""

import itertools
from collections.abc import Callable
from typing import Any

from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.inventory import Card, Source
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._probe.readings import ManagedCard, ManagementReading, Pair
from pytest_hwmatrix._process.channel import Channel

_LIBRARY = "libamd_smi.so"
# AMDSMI_STATUS_NOT_INIT and AMDSMI_STATUS_DRIVER_NOT_LOADED, which AMD's own command also takes for the same.
_WITHOUT_DRIVER = (32, 34)
# A UUID ends in the card's serial, and cards that have none all get one of these.
_NO_SERIAL = ("00-000000000000", "ff-ffffffffffff")


def main(channel: Channel, _: None) -> None:
    channel.send(event="done", reading=encode(read()))


def read() -> ManagementReading:
    try:
        import amdsmi
    except KeyError as error:  # it goes on when the library doesn't load, and trips over the first function
        if error.args != (_LIBRARY,):
            raise
        return ManagementReading(source=Source(state="missing", detail=f"{_LIBRARY} could not be loaded"))
    except AttributeError as error:
        if "undefined symbol" not in str(error):
            raise
        detail = f"the amdsmi package and {_LIBRARY} are of different releases ({error})"
        return ManagementReading(source=Source(state="mismatch", detail=detail))
    try:
        amdsmi.amdsmi_init()
        handles = amdsmi.amdsmi_get_processor_handles()
    except amdsmi.AmdSmiException as error:
        lacks_driver = getattr(error, "err_code", None) in _WITHOUT_DRIVER
        source = Source(state="no-driver" if lacks_driver else "failed", detail=describe_error(error))
        return ManagementReading(source=source)
    queries = _AmdQueries(amdsmi)
    return ManagementReading(
        source=Source(state="ok"),
        driver=queries.driver(handles[0]) if handles else None,
        cards=tuple(ManagedCard(card=queries.card(handle)) for handle in handles),
        pairs=tuple(
            Pair(cards=(i, j), kind=queries.link_kind(one, other))
            for (i, one), (j, other) in itertools.combinations(enumerate(handles), 2)
        ),
    )


class _AmdQueries:
    def __init__(self, amdsmi: Any) -> None:
        self._amdsmi = amdsmi

    def driver(self, handle: Any) -> str | None:
        """The driver that comes with the kernel has no version, and amdsmi gives the kernel's banner instead."""
        version = self._text(lambda: self._amdsmi.amdsmi_get_gpu_driver_info(handle)["driver_version"])
        return version if version and version[0].isdigit() else None

    def card(self, handle: Any) -> Card:
        uuid = self._text(lambda: self._amdsmi.amdsmi_get_gpu_device_uuid(handle))
        return Card(
            vendor="amd",
            source="amdsmi",
            name=self._text(lambda: self._amdsmi.amdsmi_get_gpu_asic_info(handle)["market_name"]),
            uuid=None if uuid and uuid.endswith(_NO_SERIAL) else uuid,
            pci_address=self._text(lambda: self._amdsmi.amdsmi_get_gpu_device_bdf(handle).lower()),
        )

    def link_kind(self, one: Any, other: Any) -> str:
        kind = self._text(lambda: self._link_kinds()[self._amdsmi.amdsmi_topo_get_link_type(one, other)["type"]])
        return kind or "unknown"

    def _link_kinds(self) -> dict[int, str]:
        """ROCm 6 answers with an `AmdSmiIoLinkType`, though it also has an `AmdSmiLinkType`, with other numbers."""
        if older := getattr(self._amdsmi, "AmdSmiIoLinkType", None):
            return {older.XGMI: "xgmi", older.PCIEXPRESS: "pcie"}
        newer = self._amdsmi.AmdSmiLinkType
        return {newer.AMDSMI_LINK_TYPE_XGMI: "xgmi", newer.AMDSMI_LINK_TYPE_PCIE: "pcie"}

    def _text(self, read: Callable[[], object]) -> str | None:
        try:
            text = str(read())
        # Its functions and keys vary between releases, and it parses whatever text the library gives it.
        except (self._amdsmi.AmdSmiException, AttributeError, KeyError, ValueError):
            return None
        return None if text in ("", "N/A") else text
