"""The physical view of a machine, as pure functions of its readings: its cards, and the links between them."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pytest_hwmatrix._model.backends import BACKENDS
from pytest_hwmatrix._model.inventory import Card, Inventory, Link
from pytest_hwmatrix._probe.readings import ManagedCard, ManagementReading, Pair, Readings
from pytest_hwmatrix._vendors.lookup import vendor_of

# These are NVML's reasons why peer access over NVLink is off, by its status.
_PEER_ACCESS_OFF = {
    1: "chipset not supported",
    2: "GPU not supported",
    3: "topology not supported",
    4: "disabled by a registry key",
    5: "not supported",
}


class PhysicalView(NamedTuple):
    """A machine's cards and links, as `Inventory` has them."""

    cards: tuple[Card, ...]
    links: tuple[Link, ...]


def physical_view(readings: Readings) -> PhysicalView:
    """Combine what the management libraries and the PCI bus show. Any two cards of one vendor get a link."""
    cards: list[Card] = []
    links: list[Link] = []
    for manager in sorted(readings.management, reverse=True):
        reading = readings.management[manager]
        links += _links(reading, offset=len(cards))
        cards += [managed.card for managed in reading.cards]
    cards = _with_bus(cards, readings.pci_cards)
    for backend in BACKENDS:
        cards = vendor_of(backend).with_lost_cards(cards, readings.count_given(backend))
    linked = {link.cards for link in links}
    for first, second in itertools.combinations(range(len(cards)), 2):
        if cards[first].vendor == cards[second].vendor and (first, second) not in linked:
            links.append(Link(cards=(first, second), kind="unknown"))
    links.sort(key=lambda link: link.cards)
    return PhysicalView(tuple(cards), tuple(links))


def nvlink_pairs(inventory: Inventory) -> set[str]:
    """Return the pairs of cards that NVLink joins, by names that hold in every process on this host."""
    names = [_pair_name(inventory, link) for link in inventory.links if link.kind == "nvlink"]
    return set(filter(None, names))


def with_lost_links(inventory: Inventory, seen: Collection[str]) -> Inventory:
    """Mark as broken the links that were up earlier. `seen` are all the `nvlink_pairs` since this boot.

    To NVML, links that have gone down look like no links.
    """
    problem = "its links were up earlier since this machine started, and are down now"
    links = []
    for link in inventory.links:
        is_lost = link.kind == "pcie" and _pair_name(inventory, link) in seen
        links.append(_broken(link, problem) if is_lost else link)
    return dataclasses.replace(inventory, links=tuple(links))


def _broken(link: Link, problem: str) -> Link:
    return dataclasses.replace(link, kind="nvlink-broken", problem=problem)


def _pair_name(inventory: Inventory, link: Link) -> str | None:
    """Name a link by the UUIDs of its cards. It has no name under MIG, which switches NVLink off."""
    cards = [inventory.cards[position] for position in link.cards]
    uuids = [card.uuid for card in cards if card.uuid and not card.mig]
    return " ".join(sorted(uuids)) if len(uuids) == 2 else None


def _with_bus(managed: list[Card], on_bus: Sequence[Card]) -> list[Card]:
    """Add what the PCI bus shows to the cards that management libraries list, and append those that none lists."""
    cards = list(managed)
    known_addresses = {card.pci_address for card in managed}
    for bus_card in on_bus:
        # A lost card can't tell its address, so it takes one that no other card has claimed.
        address = bus_card.pci_address if bus_card.pci_address in known_addresses else None
        position = _position_of(cards, bus_card.vendor, address)
        if position is None:
            cards.append(bus_card)
        else:
            cards[position] = dataclasses.replace(
                cards[position],
                name=cards[position].name or bus_card.name,
                pci_address=bus_card.pci_address,
                kernel_driver=bus_card.kernel_driver,
            )
    return cards


def _position_of(cards: Sequence[Card], vendor: str, pci_address: str | None) -> int | None:
    for position, card in enumerate(cards):
        if card.vendor == vendor and card.pci_address == pci_address:
            return position
    return None


def _links(reading: ManagementReading, offset: int) -> Iterator[Link]:
    """Yield the links between one library's cards, which start at `offset` in `Inventory.cards`."""
    addresses = {managed.card.pci_address for managed in reading.cards} - {None}
    for pair in reading.pairs:
        first, second = pair.cards
        link = Link(cards=(first + offset, second + offset), kind=pair.kind or "unknown", path=pair.path)
        if pair.kind:
            yield link
        else:
            yield _judge_nvlink(link, reading.cards[first], reading.cards[second], pair, addresses)


def _judge_nvlink(
    link: Link, first: ManagedCard, second: ManagedCard, pair: Pair, listed_addresses: set[str | None]
) -> Link:
    """Decide from the ports of two cards whether their link, so far unknown, is PCIe, NVLink or a broken NVLink."""
    pcie = dataclasses.replace(link, kind="pcie")
    if first.card.mig or second.card.mig:
        return pcie
    if first.ports == () or second.ports == ():
        if first.card.fabric and second.card.fabric:
            switched = dataclasses.replace(link, switched=True)
            return _broken(switched, "both cards belong to a switch fabric, but all the links of one are down")
        return pcie
    if first.ports is None or second.ports is None:
        return link

    direct_count = _count_ports_towards(first, second) or _count_ports_towards(second, first)
    count = direct_count or min(_count_ports_to_switch(first), _count_ports_to_switch(second))
    if not count:
        # Ports whose far end can't be identified lead to a hidden switch or to a GPU outside this container.
        count = min(_count_unexplained_ports(card, listed_addresses) for card in (first, second))
        if not count or pair.nvlink_status in _PEER_ACCESS_OFF:
            return pcie

    link = dataclasses.replace(link, count=count, switched=not direct_count)
    if link.switched:
        for fabric in (first.card.fabric, second.card.fabric):
            if fabric not in (None, "ready"):
                return _broken(link, f"the switch fabric is not ready ({fabric})")
    if pair.nvlink_status in _PEER_ACCESS_OFF:
        reason = _PEER_ACCESS_OFF[pair.nvlink_status]
        return _broken(link, f"the links are up, but peer access over them is off ({reason})")
    if pair.nvlink_status == 0:
        return dataclasses.replace(link, kind="nvlink")
    return link


def _count_ports_towards(card: ManagedCard, peer: ManagedCard) -> int:
    address = peer.card.pci_address
    if address is None:
        return 0
    return sum(port.remote_address == address for port in card.ports or ())


def _count_ports_to_switch(card: ManagedCard) -> int:
    return sum(port.remote_kind == "switch" for port in card.ports or ())


def _count_unexplained_ports(card: ManagedCard, listed_addresses: set[str | None]) -> int:
    """Count the ports that lead neither to a CPU nor to a GPU whose address is known."""
    count = 0
    for port in card.ports or ():
        if port.remote_kind == "gpu":
            count += port.remote_address is None
        elif port.remote_kind != "cpu":
            count += port.remote_address not in listed_addresses
    return count
