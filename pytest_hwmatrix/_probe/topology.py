"""The physical view: one list of cards from the management libraries and the bus, and the links between them."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence

from pytest_hwmatrix._model.inventory import Card, Inventory, Link
from pytest_hwmatrix._probe.readings import ManagedCard, ManagementReading, Pair, Readings

_PEER_STATUS = {
    1: "chipset not supported",
    2: "GPU not supported",
    3: "topology not supported",
    4: "disabled by a registry key",
    5: "not supported",
}


def physical_view(readings: Readings) -> tuple[tuple[Card, ...], tuple[Link, ...]]:
    cards: list[Card] = []
    links: list[Link] = []
    for _, reading in sorted(readings.management.items(), reverse=True):
        links += _links(reading, offset=len(cards))
        cards += [managed.card for managed in reading.cards]
    cards = _with_bus(cards, readings.pci_cards)
    linked = {link.cards for link in links}
    links += [
        Link(cards=(i, j), kind="unknown")
        for (i, one), (j, other) in itertools.combinations(enumerate(cards), 2)
        if one.vendor == other.vendor and (i, j) not in linked
    ]
    return tuple(cards), tuple(sorted(links, key=lambda link: link.cards))


def nvlink_pairs(inventory: Inventory) -> set[str]:
    """The pairs of cards that NVLink joins, by names that hold in every process on this host."""
    return {name for link in inventory.links if link.kind == "nvlink" and (name := _pair_name(inventory, link))}


def with_lost_links(inventory: Inventory, seen: Collection[str]) -> Inventory:
    """`seen` are the `nvlink_pairs` since this boot. To NVML, links that have gone down look like no links."""
    problem = "its links were up earlier since this machine started, and are down now"
    links = tuple(
        dataclasses.replace(link, kind="nvlink-broken", problem=problem)
        if link.kind == "pcie" and _pair_name(inventory, link) in seen
        else link
        for link in inventory.links
    )
    return dataclasses.replace(inventory, links=links)


def _pair_name(inventory: Inventory, link: Link) -> str | None:
    """None under MIG, which switches NVLink off."""
    uuids = [card.uuid for at in link.cards if (card := inventory.cards[at]).uuid and not card.mig]
    return " ".join(sorted(map(str, uuids))) if len(uuids) == 2 else None


def _with_bus(managed: list[Card], on_bus: Sequence[Card]) -> list[Card]:
    cards = list(managed)
    known = {card.pci_address for card in managed}
    for bus_card in on_bus:
        # A lost card can't tell its address, so it takes one that no other card has claimed.
        wanted = bus_card.pci_address if bus_card.pci_address in known else None
        same = (i for i, card in enumerate(cards) if card.vendor == bus_card.vendor and card.pci_address == wanted)
        position = next(same, None)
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


def _links(reading: ManagementReading, offset: int) -> Iterator[Link]:
    addresses = {managed.card.pci_address for managed in reading.cards} - {None}
    for pair in reading.pairs:
        i, j = pair.cards
        link = Link(cards=(i + offset, j + offset), kind=pair.kind or "unknown", path=pair.path)
        yield link if pair.kind else _judge_nvlink(link, reading.cards[i], reading.cards[j], pair, addresses)


def _judge_nvlink(link: Link, one: ManagedCard, other: ManagedCard, pair: Pair, listed: set[str | None]) -> Link:
    pcie = dataclasses.replace(link, kind="pcie")
    if one.card.mig or other.card.mig:
        return pcie
    if one.ports == () or other.ports == ():
        if one.card.fabric and other.card.fabric:
            problem = "both cards belong to a switch fabric, but all the links of one are down"
            return dataclasses.replace(link, kind="nvlink-broken", switched=True, problem=problem)
        return pcie
    if one.ports is None or other.ports is None:
        return link
    direct = _ports_towards(one, other) or _ports_towards(other, one)
    switched = min(sum(port.remote_kind == "switch" for port in card.ports or ()) for card in (one, other))
    count = direct or switched
    if not count:
        # Ports whose far end can't be identified lead to a hidden switch or to a GPU outside this container.
        count = min(_unexplained_ports(card, listed) for card in (one, other))
        if not count or pair.nvlink_status in _PEER_STATUS:
            return pcie
    link = dataclasses.replace(link, count=count, switched=not direct)
    stalled = [card.card.fabric for card in (one, other) if card.card.fabric not in (None, "ready")]
    if stalled and not direct:
        return dataclasses.replace(link, kind="nvlink-broken", problem=f"the switch fabric is not ready ({stalled[0]})")
    if pair.nvlink_status in _PEER_STATUS:
        problem = f"the links are up, but peer access over them is off ({_PEER_STATUS[pair.nvlink_status]})"
        return dataclasses.replace(link, kind="nvlink-broken", problem=problem)
    return dataclasses.replace(link, kind="nvlink") if pair.nvlink_status == 0 else link


def _ports_towards(card: ManagedCard, peer: ManagedCard) -> int:
    address = peer.card.pci_address
    return sum(address is not None and port.remote_address == address for port in card.ports or ())


def _unexplained_ports(card: ManagedCard, listed: set[str | None]) -> int:
    return sum(
        port.remote_address is None if port.remote_kind == "gpu" else port.remote_address not in listed
        for port in card.ports or ()
        if port.remote_kind != "cpu"
    )
