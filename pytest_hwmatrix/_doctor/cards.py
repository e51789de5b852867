"""The state of each card."""

from collections import Counter

from pytest_hwmatrix._doctor.model import (
    BUSY_REMEDY,
    Finding,
    Observations,
    could_not_run,
    name_cards,
    not_applicable,
    ok,
    without_nvml,
    worst_of,
)
from pytest_hwmatrix._model.backends import spec_of
from pytest_hwmatrix._model.inventory import describe_fault, known_to_driver
from pytest_hwmatrix._smoke.nccl_log import remedy_for
from pytest_hwmatrix._vendors.base import vendor_of


def lost(seen: Observations) -> Finding:
    inventory = seen.inventory
    findings = [
        Finding("failed", f"card {number}: {card.problem}", vendor_of(name).fault_advice)
        for name in inventory.backends
        for number, card in enumerate(inventory.cards)
        if card.problem and card.vendor == spec_of(name).vendor
    ]
    findings += [
        Finding(
            "failed",
            f"{inventory.device_string(name, device.index)}: {device.problem}",
            remedy_for(str(device.problem)) or vendor_of(name).fault_advice,
        )
        for name, backend in inventory.backends.items()
        for device in backend.faulty
        if not (device.busy or ((card := inventory.card_of(device)) and card.problem))
    ]
    findings += [
        Finding("warning", describe_fault(inventory, name, device), BUSY_REMEDY)
        for name, backend in inventory.backends.items()
        for device in backend.faulty
        if device.busy
    ]
    has_cards = seen.nvidia_cards() or seen.accelerators()
    return worst_of(
        findings, ok("every card answers") if has_cards else without_nvml(seen) or not_applicable("there is no card")
    )


def compute_mode(seen: Observations) -> Finding:
    cards, findings = seen.nvidia_cards(), []
    remedy = "Run `nvidia-smi -c DEFAULT` as root."
    if prohibited := [number for number, card in cards.items() if card.compute_mode == "prohibited"]:
        findings.append(Finding("failed", f"compute is prohibited on {name_cards(prohibited)}", remedy))
    if exclusive := [number for number, card in cards.items() if card.compute_mode == "exclusive"]:
        findings.append(Finding("warning", f"only one process at a time may use {name_cards(exclusive)}", remedy))
    return without_nvml(seen) or worst_of(findings, _all_read(seen, "compute_mode", "the default compute mode"))


def mig(seen: Observations) -> Finding:
    if sliced := [number for number, card in seen.nvidia_cards().items() if card.mig]:
        found = f"MIG is on for {name_cards(sliced)}: a process sees slices, with no NVLink and no NCCL between them"
        return Finding("warning", found, "For training on several GPUs, run `nvidia-smi -mig 0` as root.")
    return without_nvml(seen) or _all_read(seen, "mig", "MIG is off")


def models(seen: Observations) -> Finding:
    findings = []
    for name, backend in seen.inventory.backends.items():
        listed = backend.devices or known_to_driver(seen.inventory.cards_of(name))
        found = Counter(each.name for each in listed if each.name and name != "cpu")
        text = f"{name}: " + ", ".join(f"{count} x {model}" for model, count in found.items())
        if len(found) > 1:
            remedy = "The slowest and smallest card sets the pace: mask down to one model, by UUID."
            findings.append(Finding("warning", f"{text} are unlike", remedy))
        elif found:
            findings.append(ok(text))
    return worst_of(findings, not_applicable("there is no card"))


def memory_errors(seen: Observations) -> Finding:
    findings = [
        Finding(
            "failed",
            f"card {number} has had {card.uncorrected_errors} uncorrectable memory errors since the driver was loaded",
            "Reset the card or reboot, so that the bad pages are retired. Replace it if they come back.",
        )
        for number, card in seen.nvidia_cards().items()
        if card.uncorrected_errors
    ]
    return without_nvml(seen) or worst_of(
        findings, _all_read(seen, "uncorrected_errors", "no uncorrectable memory error")
    )


def _all_read(seen: Observations, fact: str, found: str) -> Finding:
    if all(getattr(card, fact) is None for card in seen.nvidia_cards().values()):
        return could_not_run("the cards do not report it")
    return ok(found)
