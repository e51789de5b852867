"""Where cards drop out on their way from the bus to torch."""

from pytest_hwmatrix._doctor.model import Finding, Observations, could_not_run, not_applicable, ok, worst_of
from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.inventory import known_to_driver
from pytest_hwmatrix._model.masks import describe_masks, hides_all_on_purpose, left_by_masks, masks_in_force
from pytest_hwmatrix._model.words import are_present
from pytest_hwmatrix._vendors.base import vendor_of

_NO_CARDS = not_applicable("there is no accelerator")


def counts(seen: Observations) -> Finding:
    return worst_of((_counts_of(name, seen) for name in _backends_with_hardware(seen)), _NO_CARDS)


def mask(seen: Observations) -> Finding:
    masked = [name for name in _backends_with_hardware(seen) if masks_in_force(name, seen.inventory.masks)]
    if seen.inventory.evidence != "real":
        return not_applicable("the machine is simulated")
    return worst_of((_mask_of(name, seen) for name in masked), ok("no mask hides a card"))


def container(seen: Observations) -> Finding:
    names = _backends_with_hardware(seen)
    if names and seen.pci_cards is None:
        return could_not_run("the PCI bus can't be read here")
    findings = []
    for name in names:
        on_bus, given = _on_bus(name, seen), _in_driver(name, seen)
        if on_bus and given is not None and given < on_bus:
            found = f"{are_present(on_bus, spec_of(name).hardware)} on the PCI bus, but "
            if seen.in_container:
                remedy = "To have them all, start the container with `--gpus all`, or with a --device for each."
                findings.append(Finding("warning", f"{found}this container has {given}", remedy))
            else:
                remedy = "Load the vendor's driver, and see with `lspci -k` and `dmesg` which driver has the others."
                findings.append(Finding("warning", f"{found}the driver offers {given}", remedy))
    return worst_of(findings, ok("every card on the bus is offered here") if names else _NO_CARDS)


def _backends_with_hardware(seen: Observations) -> list[str]:
    inventory = seen.inventory
    return [
        name
        for name in inventory.backends
        if name != "cpu" and (inventory.cards_of(name) or name in inventory.present())
    ]


def _on_bus(name: str, seen: Observations) -> int | None:
    """None also where the bus shows nothing of cards that exist, as under WSL."""
    return sum(card.vendor == spec_of(name).vendor for card in seen.pci_cards or ()) or None


def _in_driver(name: str, seen: Observations) -> int | None:
    listed = len(known_to_driver(seen.inventory.cards_of(name)))
    if listed or spec_of(name).nodes_tell != "count" or not spec_of(name).nodes:
        return listed or None
    return seen.nodes.get(name) or (None if seen.inventory.backend(name).devices else 0)


def _after_masks(name: str, seen: Observations, in_driver: int | None) -> int | None:
    masks = masks_in_force(name, seen.inventory.masks)
    if in_driver is None or not masks:
        return in_driver
    uuids = [card.uuid for card in known_to_driver(seen.inventory.cards_of(name))] or [None] * in_driver
    if (visible := vendor_of(name).count_visible(masks, uuids)) is not None:
        return visible
    left = left_by_masks(name, masks, in_driver)
    is_plain = all(entry.strip().isdigit() for value in masks.values() for entry in value.split(","))
    is_certain = not left or (is_plain and not spec_of(name).devices_are_cores)
    return min(in_driver, len(left)) if is_certain else None


def _counts_of(name: str, seen: Observations) -> Finding:
    in_driver, backend = _in_driver(name, seen), seen.inventory.backend(name)
    allowed, usable = _after_masks(name, seen, in_driver), len(backend.devices) + len(backend.unused)
    steps = {"PCI bus": _on_bus(name, seen), "driver": in_driver, "after masks": allowed, "torch": usable}
    found = f"{name}: " + ", ".join(f"{step} {'unknown' if count is None else count}" for step, count in steps.items())
    sliced = any(card.mig for card in seen.inventory.cards_of(name))
    if allowed is not None and usable < allowed and not sliced:
        remedy = "The driver offers cards that torch does not use: see the software and cards checks."
        return Finding("failed", f"{found} (cards drop out in torch)", remedy)
    if in_driver is not None and in_driver < (steps["PCI bus"] or 0):
        return Finding("warning", f"{found} (cards drop out in the driver)", "See visibility.container.")
    return ok(found + (" (the mask leaves some out)" if allowed is not None and allowed < (in_driver or 0) else ""))


def _mask_of(name: str, seen: Observations) -> Finding:
    masks = masks_in_force(name, seen.inventory.masks)
    shown, values = describe_masks(masks), [value.strip() for value in masks.values()]
    allowed = _after_masks(name, seen, _in_driver(name, seen) or len(seen.inventory.cards_of(name)) or None)
    unset = f"Unset {' and '.join(masks)}, or list the cards as 0,1: each once, ascending, without spaces."
    if allowed == 0 and "" in values:
        return Finding("warning", f"{shown} hides every card; an unset shell variable often causes this", unset)
    if allowed == 0 and hides_all_on_purpose(masks):
        return ok(f"{shown} switches {name} off on purpose")
    if allowed == 0:
        return Finding("failed", f"{shown} hides every card", unset)
    named = len(set(values[0].split(",")))
    if spec_of(name).binding_variable is None and allowed is not None and allowed < named:
        return Finding(
            "warning", f"{shown} names {named} cards, but the list ends at entry {allowed + 1}, which is invalid", unset
        )
    return ok(shown)
