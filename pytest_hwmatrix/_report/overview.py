"""`hwmatrix show`: an inventory for people."""

from pytest_hwmatrix._model.dtypes import EMULATED, UNSUPPORTED
from pytest_hwmatrix._model.inventory import FAST_LINKS, Device, Inventory, Link
from pytest_hwmatrix._model.masks import describe_masks
from pytest_hwmatrix._model.sizes import format_size
from pytest_hwmatrix._model.words import printable
from pytest_hwmatrix._report.hardware import describe_software, troubles
from pytest_hwmatrix._report.terminal import grid, section

_UNKNOWN = "unknown"
_LEGEND = (
    "NVn: n NVLinks; NV!: NVLink is broken; XGMI: AMD's link; HCCS, SIO: Huawei's; "
    "PIX, PXB, PHB, NODE, SYS: PCIe, nearest first; ?: unknown"
)


def overview(inventory: Inventory) -> list[str]:
    lines = [describe_software(inventory) + (f" ({inventory.torch_build} build)" if inventory.torch_build else "")]
    if inventory.evidence != "real":
        lines.append(f"This machine is {inventory.evidence}.")
    if inventory.masks:
        lines.append(f"masks: {describe_masks(inventory.masks)}")
    backends = [
        [name, backend.status, len(backend.devices), backend.collective or "-", backend.reason or ""]
        for name, backend in inventory.backends.items()
    ]
    lines = [*map(printable, lines), "", *grid(backends, ["backend", "status", "devices", "collectives", "reason"])]
    devices = [
        _device_row(inventory, name, device)
        for name, backend in inventory.backends.items()
        for device in (*backend.devices, *backend.faulty)
    ]
    lines += ["", *grid(devices, ["device", "name", "memory", "arch", "card", "remarks"])]
    if inventory.cards:
        cards = [
            [
                number,
                card.name or _UNKNOWN,
                card.pci_address or _UNKNOWN,
                card.uuid or _UNKNOWN,
                card.problem or ("MIG" if card.mig else ""),
            ]
            for number, card in enumerate(inventory.cards)
        ]
        lines += ["", *grid(cards, ["card", "name", "PCI address", "UUID", "remarks"])]
    if inventory.links:
        lines += ["", *_link_matrix(inventory), _LEGEND]
    return lines + section("attention", troubles(inventory), None)


def _device_row(inventory: Inventory, backend: str, device: Device) -> list[object]:
    remarks = [f"{device.trouble}: {device.problem}"] if device.problem else []
    for level, label in ((EMULATED, "emulates"), (UNSUPPORTED, "lacks")):
        names = dict.fromkeys(name.partition("_")[0] for name, support in device.dtypes.items() if support == level)
        remarks += [f"{label} {', '.join(names)}"] if names else []
    return [
        inventory.device_string(backend, device.index),
        device.name or _UNKNOWN,
        format_size(device.memory_bytes) if device.memory_bytes else _UNKNOWN,
        device.arch or _UNKNOWN,
        "-" if device.card is None else device.card,
        "; ".join(remarks),
    ]


def _link_matrix(inventory: Inventory) -> list[str]:
    labels = {pair: _label(link) for link in inventory.links for pair in (link.cards, link.cards[::-1])}
    numbers = sorted({one for one, _ in labels})
    rows = [[one, *("X" if one == other else labels.get((one, other), "") for other in numbers)] for one in numbers]
    return grid(rows, ["card", *map(str, numbers)])


def _label(link: Link) -> str:
    by_kind = {**FAST_LINKS, "nvlink": f"NV{link.count or ''}", "nvlink-broken": "NV!", "pcie": link.path or "PCIe"}
    return by_kind.get(link.kind, "?")
