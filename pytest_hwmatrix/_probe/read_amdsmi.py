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
# These are AMDSMI_STATUS_NOT_INIT and AMDSMI_STATUS_DRIVER_NOT_LOADED. AMD's own command also treats them alike.
_WITHOUT_DRIVER = (32, 34)
# A UUID ends in the card's serial, and cards that have none all get one of these.
_NO_SERIAL = ("00-000000000000", "ff-ffffffffffff")


def main(channel: Channel, _: None) -> None:
    """Send the reading to the parent."""
    channel.send(event="done", reading=encode(read()))


def read() -> ManagementReading:
    """Read the driver, the cards and their links, or else why amdsmi does not work."""
    try:
        import amdsmi
    except KeyError as error:
        # The package goes on when its library doesn't load, and trips over the first function.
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
    pairs = [
        Pair(cards=(first, second), kind=queries.link_kind(handles[first], handles[second]))
        for first, second in itertools.combinations(range(len(handles)), 2)
    ]
    return ManagementReading(
        source=Source(state="ok"),
        driver=queries.driver(handles[0]) if handles else None,
        cards=tuple(ManagedCard(card=queries.card(handle)) for handle in handles),
        pairs=tuple(pairs),
    )


class _AmdQueries:
    """The queries that we make of amdsmi. A fact that it can't give is None."""

    def __init__(self, amdsmi: Any) -> None:
        self._amdsmi = amdsmi

    def driver(self, handle: Any) -> str | None:
        """Return the driver's version.

        The driver that comes with the kernel has no version, and amdsmi gives the kernel's banner instead.
        """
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

    def link_kind(self, first: Any, second: Any) -> str:
        """Return the `Link.kind` between the cards that have these handles."""

        def read_kind() -> str:
            kinds = self._link_kinds()
            link = self._amdsmi.amdsmi_topo_get_link_type(first, second)
            return kinds[link["type"]]

        return self._text(read_kind) or "unknown"

    def _link_kinds(self) -> dict[int, str]:
        """Return our name for each of amdsmi's types of link.

        ROCm 6 answers with an `AmdSmiIoLinkType`, though it also has an `AmdSmiLinkType`, with other numbers.
        """
        older = getattr(self._amdsmi, "AmdSmiIoLinkType", None)
        if older:
            return {older.XGMI: "xgmi", older.PCIEXPRESS: "pcie"}
        newer = self._amdsmi.AmdSmiLinkType
        return {newer.AMDSMI_LINK_TYPE_XGMI: "xgmi", newer.AMDSMI_LINK_TYPE_PCIE: "pcie"}

    def _text(self, read: Callable[[], object]) -> str | None:
        """Run a query, and return its answer as text, if it has one."""
        try:
            text = str(read())
        # Its functions and keys vary between releases, and it parses whatever text the library gives it.
        except (self._amdsmi.AmdSmiException, AttributeError, KeyError, ValueError):
            return None
        return None if text in ("", "N/A") else text
