"""A machine in a line, for pytest's header and for reports."""

from collections import Counter

from pytest_hwmatrix._model.inventory import FAST_LINKS, Inventory, describe_fault
from pytest_hwmatrix._model.oldest_torch import age_warning
from pytest_hwmatrix._model.sizes import format_size
from pytest_hwmatrix._model.words import printable


def describe_machine(inventory: Inventory) -> str:
    parts = [_describe_backend(inventory, name) for name in inventory.present()]
    return f"{', '.join(parts) or 'no backend'}; {describe_software(inventory)}"


def describe_software(inventory: Inventory) -> str:
    shown = {"torch": "torch", "cuda": "CUDA", "hip": "HIP", "nccl": "NCCL", "driver": "driver"}
    versions = [f"{label} {version}" for name, label in shown.items() if (version := inventory.versions.get(name))]
    return ", ".join(versions if inventory.versions.get("torch") else ["no working torch", *versions])


def header_lines(inventory: Inventory) -> list[str]:
    label = {"real": "", "simulated": " (simulated)", "planned": f" (planned: {inventory.description})"}
    lines = [
        f"{label[inventory.evidence]}: {describe_machine(inventory)}",
        *(f": {line}" for line in troubles(inventory)),
    ]
    return [printable(f"hwmatrix{line}") for line in lines]


def troubles(inventory: Inventory) -> list[str]:
    """What a reader would not expect: faults, and cards that torch can't use."""
    lines = []
    for name, backend in inventory.backends.items():
        if backend.status == "broken":
            lines.append(f"{name} is {backend.trouble}: {backend.reason}")
        elif backend.status == "absent" and inventory.cards_of(name) and inventory.evidence == "real":
            lines.append(f"{name} is absent: {backend.reason}")
        elif backend.status == "available":
            lines += [describe_fault(inventory, name, device) for device in backend.faulty]
            lines += [
                f"{inventory.device_string(name, spare.index)} is left unused: {spare.problem}"
                for spare in backend.unused
            ]
    lines += filter(None, [age_warning(inventory)])
    lines += dict.fromkeys(f"NVLink is broken: {link.problem}" for link in inventory.links if link.problem)
    return lines + [f"{module} breaks `import torch`: {error}" for module, error in inventory.import_breakers.items()]


def _describe_backend(inventory: Inventory, name: str) -> str:
    backend = inventory.backend(name)
    if backend.status == "broken":
        return f"{name} ({backend.trouble})"
    if name == "cpu":
        return name
    models = Counter(
        (device.name or "unnamed device")
        + (f", {format_size(device.memory_bytes)}" if device.memory_bytes and inventory.evidence != "simulated" else "")
        for device in backend.devices
    )
    cards = {device.card for device in backend.devices}
    kinds = {link.kind for link in inventory.links if cards.issuperset(link.cards)}
    wiring = [label for kind, label in FAST_LINKS.items() if kind in kinds]
    return f"{name} ({'; '.join([*(f'{count} x {model}' for model, count in models.items()), *wiring])})"
