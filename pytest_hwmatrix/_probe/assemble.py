"""Raw readings to a survey, as pure functions: its backends, and then its cards and links."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from pytest_hwmatrix._model.backends import BACKENDS, NVIDIA, spec_of
from pytest_hwmatrix._model.codec import FrozenDict
from pytest_hwmatrix._model.inventory import Backend, Card, Device, Inventory, Link, why_unusable
from pytest_hwmatrix._model.masks import masks_in_force
from pytest_hwmatrix._probe.readings import BackendReading, ManagedCard, ManagementReading, Pair, Readings
from pytest_hwmatrix._probe.status import Explanation, State, explain_no_devices
from pytest_hwmatrix._probe.survey import Survey
from pytest_hwmatrix._vendors.lookup import vendor_of

_PEER_STATUS = {
    1: "chipset not supported",
    2: "GPU not supported",
    3: "topology not supported",
    4: "disabled by a registry key",
    5: "not supported",
}


def assemble(readings: Readings) -> Survey:
    cards, links = physical_view(readings)
    names = [*BACKENDS, *sorted(readings.backends.keys() - BACKENDS.keys())]
    backends = {name: _backend(name, readings, cards, is_meant=False) for name in names}
    if_meant = {name: _backend(name, readings, cards, is_meant=True) for name in names}
    inventory = Inventory(
        platform=readings.platform,
        backends=FrozenDict(backends),
        cards=cards,
        links=links,
        versions=FrozenDict(readings.all_versions()),
        torch_build=readings.build_name(),
        torch_archs=readings.torch_archs,
        host_collectives=readings.host_collectives,
        masks=FrozenDict(readings.masks),
        sources=FrozenDict((name, reading.source) for name, reading in sorted(readings.management.items())),
        import_breakers=FrozenDict(sorted(readings.import_breakers.items())),
    )
    return Survey(
        inventory=inventory,
        if_meant=FrozenDict((name, backend) for name, backend in if_meant.items() if backend != backends[name]),
        passed_to_container=tuple(name for name in names if _is_passed_to_container(name, readings)),
    )


def _is_passed_to_container(name: str, readings: Readings) -> bool:
    """Whether a container has both a card's node and the driver's library. `--privileged` gives only the nodes."""
    # Under WSL, one node stands for every GPU.
    has_node = name in readings.nodes or name in readings.withheld or readings.on_wsl
    manager = readings.management.get(spec_of(name).manager or "")
    has_library = manager is not None and manager.source.state != "missing"
    return readings.in_container and has_node and has_library


def _backend(name: str, readings: Readings, cards: Sequence[Card], *, is_meant: bool) -> Backend:
    """Judge one backend. `is_meant` is whether hardware that was never set up is a fault."""
    spec = spec_of(name)
    if name == "cpu" and not readings.torch_installed:
        return Backend(status="available", device_string="cpu", devices=(Device(index=0, name="CPU"),))
    reading = readings.backends.get(name) or BackendReading()
    own_cards = {position: card for position, card in enumerate(cards) if card.vendor == spec.vendor}
    devices = [_joined(device, own_cards) for device in _identified(reading)]
    if devices:
        masks = masks_in_force(name, readings.masks)
        devices += vendor_of(name).uncounted(devices, own_cards, masks, _count_given(name, readings))
    good = [device for device in devices if device.problem is None]
    faulty, unused = _faulty_and_unused(name, devices, readings, is_meant=is_meant)
    backend = Backend(
        status="available",
        device_string=spec.device_string,
        devices=tuple(good),
        faulty=tuple(faulty),
        unused=tuple(unused),
        collective=reading.collective,
        peers=reading.peers,
        loader=reading.loader,
    )
    if good:
        return backend
    if faulty:
        explanation = _explain_faulty(name, faulty, readings)
    elif unused:
        explanation = Explanation(State.NOT_OURS, str(unused[0].problem))
    else:
        explanation = explain_no_devices(name, readings, list(own_cards.values()))
    if explanation.state is State.FAILED:
        return dataclasses.replace(backend, status="broken", reason=explanation.reason)
    if explanation.state is State.NEVER_SET_UP and is_meant:
        return dataclasses.replace(backend, status="broken", reason=f"{explanation.reason}. {explanation.remedy}")
    return dataclasses.replace(backend, status="absent", reason=explanation.reason)


def _faulty_and_unused(
    name: str, devices: Sequence[Device], readings: Readings, *, is_meant: bool
) -> tuple[list[Device], list[Device]]:
    """Sort the devices that have failed their check into those that are a fault, and those that are none."""
    faulty = []
    unused = []
    for device in devices:
        if device.problem is None:
            continue
        lack = _lack_of_kernels(name, device, readings)
        why_unused = vendor_of(name).why_unused(device, readings.torch_archs)
        if why_unused or (lack and not is_meant):
            unused.append(dataclasses.replace(device, problem=why_unused or lack, busy=False))
        elif lack:
            faulty.append(dataclasses.replace(device, problem=lack, busy=False))
        else:
            faulty.append(device)
    return faulty, unused


def _lack_of_kernels(name: str, device: Device, readings: Readings) -> str | None:
    """Say that a card is too old or too new for this build of torch, if it is."""
    if device.busy or device.arch is None or not readings.torch_archs:
        return None
    if vendor_of(name).has_kernels(device.arch, readings.torch_archs):
        return None
    return f"this torch has no kernels for architecture {device.arch}"


def _explain_faulty(name: str, faulty: Sequence[Device], readings: Readings) -> Explanation:
    failed = [device for device in faulty if not _lack_of_kernels(name, device, readings)]
    if failed:
        return Explanation(State.FAILED, why_unusable(failed))
    return Explanation(State.NEVER_SET_UP, str(faulty[0].problem), "Install a torch that covers the card")


def _count_given(name: str, readings: Readings) -> int:
    """Count the devices on which the bus and /dev agree. A node may outlive its card."""
    vendor = vendor_of(name)
    behind_nodes = vendor.cards_behind(readings.nodes.get(name, 0)) or 0
    on_bus = [card for card in readings.pci_cards if card.vendor == spec_of(name).vendor]
    ours = [card for card in on_bus if not vendor.is_passed_through(card)]
    return vendor.devices_on(min(behind_nodes, len(ours))) or 0


def _identified(reading: BackendReading) -> list[Device]:
    """A UUID that two devices share is a placeholder, and would give them one lease."""
    uuids, names = Counter(device.uuid for device in reading.devices.values()), dict(enumerate(reading.mask_names))
    return [
        dataclasses.replace(device, uuid=device.uuid if uuids[device.uuid] == 1 else None, mask_name=names.get(index))
        for index, device in sorted(reading.devices.items())
    ]


def _bare(uuid: str | None) -> str | None:
    return uuid and uuid.lower().removeprefix("gpu-")


def _joined(device: Device, cards: dict[int, Card]) -> Device:
    """By UUID, else by PCI address, and never by index: torch and NVML number cards differently."""
    by_uuid = (position for position, card in cards.items() if device.uuid and _bare(card.uuid) == _bare(device.uuid))
    by_address = (
        position for position, card in cards.items() if device.pci_address and card.pci_address == device.pci_address
    )
    position = next(itertools.chain(by_uuid, by_address), None)
    if position is None:
        return device
    card = cards[position]
    return dataclasses.replace(
        device,
        card=position,
        uuid=card.uuid if _bare(card.uuid) == _bare(device.uuid) else device.uuid,
        pci_address=device.pci_address or card.pci_address,
        problem=device.problem or card.problem,
        # A card on which compute is prohibited gives the same error as one that is held.
        busy=device.busy and card.problem is None and card.compute_mode != "prohibited",
    )


def physical_view(readings: Readings) -> tuple[tuple[Card, ...], tuple[Link, ...]]:
    cards: list[Card] = []
    links: list[Link] = []
    for _, reading in sorted(readings.management.items(), reverse=True):
        links += _links(reading, offset=len(cards))
        cards += [managed.card for managed in reading.cards]
    cards = _with_bus(cards, readings.pci_cards)
    cards = _with_lost_cards(cards, _count_given(NVIDIA, readings))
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


def _with_lost_cards(cards: list[Card], given: int) -> list[Card]:
    """Give a problem to the NVIDIA cards that NVML should list and does not. `given` cards have a node under /dev."""
    listed = sum(card.source == "nvml" for card in cards)
    if not listed:
        return cards
    unlisted = [
        position
        for position, card in enumerate(cards)
        if card.vendor == spec_of(NVIDIA).vendor
        and card.source == "pci"
        and not vendor_of(NVIDIA).is_passed_through(card)
    ]
    lost = unlisted[: max(0, given - listed)]
    problem = "it is on the PCI bus and has a node under /dev, but the driver does not list it"
    return [dataclasses.replace(card, problem=problem) if at in lost else card for at, card in enumerate(cards)]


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
