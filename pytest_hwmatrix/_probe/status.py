"""Whether a backend with no usable device is absent or broken, and why."""

from pytest_hwmatrix._model.backends import BUILT_IN, spec_of
from pytest_hwmatrix._model.inventory import Card, Source, Status, known_to_driver
from pytest_hwmatrix._model.masks import MANY, describe_masks, left_by_masks, masks_in_force
from pytest_hwmatrix._model.words import are_present
from pytest_hwmatrix._probe.readings import BackendReading, Readings
from pytest_hwmatrix._vendors.base import vendor_of

Explanation = tuple[Status, str]


def build_name(readings: Readings) -> str | None:
    return (spec_of(readings.built_in or "cpu").build or "CPU") if readings.versions else None


def explain_no_devices(name: str, readings: Readings, cards: list[Card]) -> Explanation:
    spec = spec_of(name)
    reading = readings.backends.get(name)
    has_hardware = bool(cards) or (name in readings.with_nodes and spec.nodes_tell != "nothing")
    if not readings.torch_installed:
        return _not_installed(name, readings, cards, "torch is not installed")
    if readings.torch_failure:
        suspect = name == "cpu" or has_hardware or reading is not None or _manager_failure(name, readings)
        return ("broken" if suspect else "absent"), readings.torch_failure
    if reading is None and name in BUILT_IN:
        build = build_name(readings)
        return _not_installed(name, readings, cards, f"this torch is {'an' if build == 'XPU' else 'a'} {build} build")
    if reading is None:
        return _not_installed(name, readings, cards, f"{spec.package} is not installed")
    if reading.failure:
        return "broken", reading.failure
    if reading.import_error:
        if has_hardware:
            return "broken", f"importing {spec.package} raised {reading.import_error}"
        return "absent", f"no {spec.hardware} was found, and importing {spec.package} raised {reading.import_error}"
    masks = masks_in_force(name, readings.masks)
    own = vendor_of(name).explain_no_devices(cards, masks, _manager(name, readings), _runtime_says(reading))
    if own is None:
        return _explain_zero_count(name, reading, readings, cards, has_hardware)
    status, reason = own
    return _masked(name, readings, known_to_driver(cards) or cards) if reason is None else (status, reason)


def _manager_failure(name: str, readings: Readings) -> str | None:
    return vendor_of(name).manager_failure(_manager(name, readings))


def _manager(name: str, readings: Readings) -> Source:
    reading = readings.management.get(spec_of(name).manager or "")
    return reading.source if reading else Source(state="missing")


def _not_installed(name: str, readings: Readings, cards: list[Card], lack: str) -> Explanation:
    text = f"{are_present(len(cards), spec_of(name).hardware)}, but {lack}" if cards else lack
    if failure := _manager_failure(name, readings):
        text += f", and {failure}" + ("" if cards else ", so the cards are unknown")
    return "absent", text


def _masked(name: str, readings: Readings, cards: list[Card]) -> Explanation:
    masks = describe_masks(masks_in_force(name, readings.masks))
    if cards:
        return "absent", f"{are_present(len(cards), spec_of(name).hardware)}, but masked by {masks}"
    return "absent", f"every {spec_of(name).hardware} is masked by {masks}"


def _runtime_says(reading: BackendReading) -> str:
    return f": {reading.error}" if reading.error else ""


def _explain_zero_count(
    name: str, reading: BackendReading, readings: Readings, cards: list[Card], has_hardware: bool
) -> Explanation:
    spec = spec_of(name)
    if not has_hardware:
        said = "" if name in BUILT_IN else _runtime_says(reading)
        return "absent", f"no {spec.hardware} was found{said}"
    if not left_by_masks(name, readings.masks, len(cards) or MANY):
        return _masked(name, readings, cards)
    present = are_present(len(cards), spec.hardware) if cards else f"there are {spec.hardware} nodes under /dev"
    if not reading.registered and spec.may_register_nothing:
        return "absent", f"{present}, but the installed {spec.package} provides no torch.{name}"
    if name in readings.with_nodes:
        return "broken", f"{present}, but torch finds none{_runtime_says(reading)}"
    if all(card.kernel_driver for card in cards):
        return "absent", f"{present} on the PCI bus, but none was passed to this container (no node under /dev)"
    return "broken", f"{present} on the PCI bus, but the kernel driver is not loaded"
