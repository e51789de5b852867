"""Raw readings to an inventory, as pure functions: its backends, and then its cards and links.

What this process was given and can't use is broken. What it was not given, or was told to leave alone, is absent.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from pytest_hwmatrix._model.backends import BACKENDS, BUILT_IN, NVIDIA, spec_of
from pytest_hwmatrix._model.codec import FrozenDict
from pytest_hwmatrix._model.inventory import (
    Backend,
    Card,
    Device,
    Inventory,
    Link,
    Source,
    Status,
    known_to_driver,
    lacks_package,
)
from pytest_hwmatrix._model.masks import MANY, describe_masks, hides_all_on_purpose, left_by_masks, masks_in_force
from pytest_hwmatrix._model.words import are_present
from pytest_hwmatrix._probe.readings import BackendReading, ManagedCard, ManagementReading, Pair, Readings
from pytest_hwmatrix._vendors.base import vendor_of

Explanation = tuple[Status, str]
_PEER_STATUS = {
    1: "chipset not supported",
    2: "GPU not supported",
    3: "topology not supported",
    4: "disabled by a registry key",
    5: "not supported",
}


def assemble(readings: Readings) -> Inventory:
    cards, links = physical_view(readings)
    names = [*BACKENDS, *sorted(readings.backends.keys() - BACKENDS.keys())]
    backends = {name: _backend(name, readings, cards) for name in names}
    return Inventory(
        platform=readings.platform,
        backends=FrozenDict(backends),
        cards=cards,
        links=links,
        versions=_versions(readings),
        torch_build=build_name(readings),
        torch_archs=readings.torch_archs,
        host_collectives=readings.host_collectives,
        masks=FrozenDict(readings.masks),
        sources=FrozenDict((name, reading.source) for name, reading in sorted(readings.management.items())),
        import_breakers=FrozenDict(sorted(readings.import_breakers.items())),
    )


def _versions(readings: Readings) -> FrozenDict[str | None]:
    nvml = readings.management.get("nvml")
    manager = readings.management.get(spec_of(readings.built_in or NVIDIA).manager or "nvml")
    return FrozenDict(
        {
            **dict.fromkeys(("torch", "cuda", "hip", "nccl")),
            **readings.versions,
            "driver": manager.driver if manager else None,
            "driver_cuda": nvml.driver_cuda if nvml else None,
        }
    )


def _backend(name: str, readings: Readings, cards: Sequence[Card]) -> Backend:
    spec, vendor = spec_of(name), vendor_of(name)
    if name == "cpu" and not readings.torch_installed:
        return Backend(status="available", device_string="cpu", devices=(Device(index=0, name="CPU"),))
    reading = readings.backends.get(name) or BackendReading()
    own_cards = {position: card for position, card in enumerate(cards) if card.vendor == spec.vendor}
    devices = [_joined(device, own_cards) for device in _identified(reading)]
    if devices:
        devices += vendor.uncounted(devices, own_cards, masks_in_force(name, readings.masks), _given(name, readings))
    good = tuple(device for device in devices if device.problem is None)
    faulty, unused = [], []
    for device in (device for device in devices if device.problem is not None):
        if why := vendor.why_unused(device, readings.torch_archs, beside_a_card=bool(good)):
            unused.append(dataclasses.replace(device, problem=why, busy=False))
        else:
            faulty.append(device)
    status, reason = _status(good, faulty, unused) or explain_no_devices(name, readings, list(own_cards.values()))
    return Backend(
        status=status,
        reason=reason,
        device_string=spec.device_string,
        devices=good,
        faulty=tuple(faulty),
        unused=tuple(unused),
        collective=reading.collective,
        peers=reading.peers,
        loader=reading.loader,
    )


def _given(name: str, readings: Readings) -> int:
    """How many devices the bus and /dev agree on. A node may outlive its card."""
    spec = spec_of(name)
    if spec.nodes_tell != "count" or spec.devices_are_cores:
        return 0
    return min(readings.nodes.get(name, 0), sum(card.vendor == spec.vendor for card in readings.pci_cards))


def _status(
    good: Sequence[Device], faulty: Sequence[Device], unused: Sequence[Device]
) -> tuple[Status, str | None] | None:
    """With its reason. None if there is no device to go by."""
    if good:
        return "available", None
    if faulty:
        worst = min(faulty, key=lambda device: device.busy)
        return "broken", f"device {worst.index} {'is in use' if worst.busy else 'failed its check'}: {worst.problem}"
    return ("absent", unused[0].problem) if unused else None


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


def build_name(readings: Readings) -> str | None:
    return (spec_of(readings.built_in or "cpu").build or "CPU") if readings.versions else None


def explain_no_devices(name: str, readings: Readings, cards: Sequence[Card]) -> Explanation:
    """For a backend of which torch has counted no device. `cards` are its vendor's."""
    spec, reading = spec_of(name), readings.backends.get(name)
    has_nodes = name in readings.nodes and spec.nodes_tell != "nothing"
    has_hardware = bool(cards or has_nodes or _manager_failure(name, readings))
    masks = masks_in_force(name, readings.masks)
    present = _describe_hardware(name, cards)

    if not readings.torch_installed:
        return "absent", _describe_lack(name, readings, cards, "torch is not installed")
    if readings.torch_failure:
        return ("broken" if name == "cpu" or has_hardware or reading else "absent"), readings.torch_failure
    if has_hardware and hides_all_on_purpose(masks):
        return "absent", f"{present}, but masked by {describe_masks(masks)}"

    if reading is None:
        reason = _describe_lack(name, readings, cards, _missing_package(name, readings))
        if not _is_given(name, readings, cards) or _is_spare(name, readings, cards):
            return "absent", reason
        return "broken", f"{reason}. Install {spec.package}, or leave {name} out of --hw-backends"
    if reading.failure:
        return "broken", reading.failure
    if reading.import_error:
        raised = f"importing {spec.package} raised {reading.import_error}"
        if has_hardware or not (spec.pci_ids and readings.has_pci_bus):
            return "broken", raised
        return "absent", f"no {spec.hardware} was found, and {raised}"

    runtime_says = f": {reading.error}" if reading.error else ""
    if not has_hardware:
        return "absent", f"no {spec.hardware} was found{'' if name in BUILT_IN else runtime_says}"
    if not reading.registered and spec.may_register_nothing:
        return "absent", f"{present}, but the installed {spec.package} provides no torch.{name}"
    if not _is_given(name, readings, cards):
        return _explain_not_given(name, readings, cards)
    if masks and not _count_left(name, readings, cards):
        remedy = "List cards that are there, each once, or set it to -1 to hide them all"
        return "broken", f"{present}, but {describe_masks(masks)} selects none of them. {remedy}"
    finding = vendor_of(name).why_none_starts(cards, _manager(name, readings)) or "torch finds none"
    return "broken", f"{present}, but {finding}{runtime_says}"


def without_left_out(inventory: Inventory, wanted: Collection[str]) -> Inventory:
    """Nobody has to install the package for cards that `--hw-backends` leaves out."""
    left_out = {
        name: dataclasses.replace(backend, status="absent", reason="--hw-backends leaves it out")
        for name, backend in inventory.backends.items()
        if wanted and name not in wanted and backend.status == "broken" and lacks_package(inventory, name)
    }
    if not left_out:
        return inventory
    return dataclasses.replace(inventory, backends=FrozenDict({**inventory.backends, **left_out}))


def _is_given(name: str, readings: Readings, cards: Sequence[Card]) -> bool:
    """The bus also shows the cards that a container or a scheduler has kept back."""
    if name in readings.withheld:
        return False
    has_nodes = name in readings.nodes and (bool(cards) or spec_of(name).nodes_tell != "nothing")
    return bool(has_nodes or known_to_driver(cards) or _manager_failure(name, readings))


def _is_spare(name: str, readings: Readings, cards: Sequence[Card]) -> bool:
    """Whether its cards are there for something other than this torch."""
    uses_another = any(other != "cpu" and reading.count for other, reading in readings.backends.items())
    only_draws = spec_of(name).drives_screens and all(card.pci_address in readings.own_graphics for card in cards)
    return uses_another or only_draws


def _explain_not_given(name: str, readings: Readings, cards: Sequence[Card]) -> Explanation:
    on_bus = f"{_describe_hardware(name, cards)} on the PCI bus"
    if name in readings.withheld:
        return "absent", f"{on_bus}, but this job's device rules allow none"
    if name == NVIDIA and _manager(name, readings).state == "missing":  # the library comes with the driver
        return "absent", f"{on_bus}, but no driver is installed here"
    if all(card.kernel_driver for card in cards):
        return "absent", f"{on_bus}, but none was passed to this container (no node under /dev)"
    return "broken", f"{on_bus}, but the kernel driver is not loaded"


def _count_left(name: str, readings: Readings, cards: Sequence[Card]) -> int:
    """How many of the cards that this process was given its masks leave."""
    uuids = [card.uuid for card in known_to_driver(cards)]
    if uuids and (count := vendor_of(name).count_visible(readings.masks, uuids)) is not None:
        return count
    nodes = readings.nodes.get(name) if spec_of(name).nodes_tell == "count" else None
    return len(left_by_masks(name, readings.masks, nodes or len(cards) or MANY))


def _missing_package(name: str, readings: Readings) -> str:
    if name not in BUILT_IN:
        return f"{spec_of(name).package} is not installed"
    build = build_name(readings)
    return f"this torch is {'an' if build == 'XPU' else 'a'} {build} build"


def _manager_failure(name: str, readings: Readings) -> str | None:
    return vendor_of(name).manager_failure(_manager(name, readings))


def _manager(name: str, readings: Readings) -> Source:
    reading = readings.management.get(spec_of(name).manager or "")
    return reading.source if reading else Source(state="missing")


def _describe_hardware(name: str, cards: Sequence[Card]) -> str:
    hardware = spec_of(name).hardware
    count = len(known_to_driver(cards) or cards)
    return are_present(count, hardware) if count else f"there are signs of a driver for {hardware}s"


def _describe_lack(name: str, readings: Readings, cards: Sequence[Card], lack: str) -> str:
    has_nodes = name in readings.nodes and spec_of(name).nodes_tell == "count"
    text = f"{_describe_hardware(name, cards)}, but {lack}" if cards or has_nodes else lack
    if failure := _manager_failure(name, readings):
        text += f", and {failure}" + ("" if cards else ", so the cards are unknown")
    return text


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
