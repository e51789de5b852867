"""Raw readings to an inventory, as a pure function."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

from pytest_hwmatrix._model.backends import BACKENDS, BUILT_IN, NVIDIA, spec_of
from pytest_hwmatrix._model.codec import FrozenDict
from pytest_hwmatrix._model.inventory import Backend, Card, Device, Inventory, Status
from pytest_hwmatrix._model.masks import masks_in_force
from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._probe.readings import BackendReading, Readings
from pytest_hwmatrix._probe.status import build_name, explain_no_devices
from pytest_hwmatrix._probe.topology import physical_view
from pytest_hwmatrix._vendors.base import vendor_of


def assemble(readings: Readings, simulation: Simulation | None = None) -> Inventory:
    cards, links = physical_view(readings)
    names = [*BACKENDS, *sorted(readings.backends.keys() - BACKENDS.keys())]
    backends = {name: _backend(name, readings, cards) for name in names}
    found = Inventory(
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
    return found if simulation is None else _as_simulated(found, simulation)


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


def _as_simulated(found: Inventory, simulation: Simulation) -> Inventory:
    """The machine as it is described, once the probe has seen its devices compute. Only the CPU stays as found."""
    name, machine = simulation.backend, simulation.machine
    backends = dict(found.backends)
    for other, backend in found.backends.items():
        if other not in ("cpu", name) and (backend.status != "absent" or other in BUILT_IN):
            backends[other] = Backend(
                status="absent", reason="this run is simulated", device_string=backend.device_string
            )
    if name != "cpu" and len(found.backend(name).devices) == len(simulation.devices):
        backends[name] = machine.backend(name)
    return dataclasses.replace(
        machine,
        platform=found.platform,
        backends=FrozenDict(backends),
        versions=FrozenDict({**machine.versions, "torch": found.versions["torch"]}),
        host_collectives=found.host_collectives,
        masks=FrozenDict(),
        import_breakers=found.import_breakers,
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
