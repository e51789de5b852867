"""Whether a backend with no usable device is absent or broken, and why."""

from pytest_hwmatrix._model.backends import BUILT_IN, spec_of
from pytest_hwmatrix._model.inventory import Card, Source, Status
from pytest_hwmatrix._model.masks import cuda_visible, describe_masks, leaves_a_device, masks_in_force
from pytest_hwmatrix._model.words import are_present
from pytest_hwmatrix._probe.readings import BackendReading, Readings

_BUILD_NAMES = {None: "CPU", "cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU", "mps": "macOS"}
# Other hardware creates these backends' nodes too, so alone they are no sign.
_SHARED_NODES = ("xpu", "tpu")

Finding = tuple[Status, str]


def build_name(readings: Readings) -> str | None:
    return _BUILD_NAMES[readings.built_in] if readings.versions else None


def explain_no_devices(name: str, readings: Readings, cards: list[Card]) -> Finding:
    spec = spec_of(name)
    reading = readings.backends.get(name)
    sign = bool(cards) or (name in readings.with_nodes and name not in _SHARED_NODES)
    if not readings.torch_installed:
        return _not_installed(name, readings, cards, "torch is not installed")
    if readings.torch_failure:
        suspect = name == "cpu" or sign or reading is not None or _nvml_trouble(name, readings)
        return ("broken" if suspect else "absent"), readings.torch_failure
    if reading is None and name in BUILT_IN:
        build = build_name(readings)
        return _not_installed(name, readings, cards, f"this torch is {'an' if build == 'XPU' else 'a'} {build} build")
    if reading is None:
        return _not_installed(name, readings, cards, f"{spec.package} is not installed")
    if reading.failure:
        return "broken", reading.failure
    if reading.import_error:
        if sign:
            return "broken", f"importing {spec.package} raised {reading.import_error}"
        return "absent", f"no {spec.hardware} was found, and importing {spec.package} raised {reading.import_error}"
    if name == "cuda":
        return _explain_cuda(reading, readings, cards)
    return _explain_zero_count(name, reading, readings, cards, sign)


def _nvml_trouble(name: str, readings: Readings) -> str | None:
    source = _nvml(readings)
    return f"NVML failed: {source.detail}" if name == "cuda" and source.state in ("mismatch", "failed") else None


def _nvml(readings: Readings) -> Source:
    return readings.management["nvml"].source if "nvml" in readings.management else Source(state="missing")


def _not_installed(name: str, readings: Readings, cards: list[Card], lack: str) -> Finding:
    text = f"{are_present(len(cards), spec_of(name).hardware)}, but {lack}" if cards else lack
    if trouble := _nvml_trouble(name, readings):
        text += f", and {trouble}" + ("" if cards else ", so the cards are unknown")
    return "absent", text


def _masked(name: str, readings: Readings, cards: list[Card]) -> Finding:
    masks = describe_masks(masks_in_force(name, readings.masks))
    if cards:
        return "absent", f"{are_present(len(cards), spec_of(name).hardware)}, but masked by {masks}"
    return "absent", f"every {spec_of(name).hardware} is masked by {masks}"


def _runtime_says(reading: BackendReading) -> str:
    return f": {reading.error}" if reading.error else ""


def _explain_cuda(reading: BackendReading, readings: Readings, cards: list[Card]) -> Finding:
    source = _nvml(readings)
    listed = [card for card in cards if card.source == "nvml"]
    masks = masks_in_force("cuda", readings.masks)
    if listed:
        if not cuda_visible(masks.get("CUDA_VISIBLE_DEVICES"), [card.uuid for card in listed]):
            return _masked("cuda", readings, listed)
        return "broken", f"{are_present(len(listed), 'NVIDIA GPU')}, but CUDA does not start{_runtime_says(reading)}"
    if trouble := _nvml_trouble("cuda", readings):
        if not leaves_a_device("cuda", masks, 1 << 16):
            return _masked("cuda", readings, cards)
        return "broken", f"{trouble}, and CUDA does not start{_runtime_says(reading)}"
    if not cards:
        return "absent", "no NVIDIA GPU was found"
    if source.state == "missing":
        return "absent", f"{are_present(len(cards), 'NVIDIA GPU')} on the PCI bus, but no driver is installed here"
    return _explain_zero_count("cuda", reading, readings, cards, sign=True)


def _explain_zero_count(
    name: str, reading: BackendReading, readings: Readings, cards: list[Card], sign: bool
) -> Finding:
    spec = spec_of(name)
    if not sign:
        if reading.error and name not in BUILT_IN:
            return "absent", f"no {spec.hardware} was found{_runtime_says(reading)}"
        return "absent", f"no {spec.hardware} was found"
    if not leaves_a_device(name, masks_in_force(name, readings.masks), len(cards) or 1 << 16):
        return _masked(name, readings, cards)
    present = are_present(len(cards), spec.hardware) if cards else f"there are {spec.hardware} nodes under /dev"
    if not reading.registered and name == "neuron":
        return "absent", f"{present}, but the installed {spec.package} provides no torch.{name}"
    if name in readings.with_nodes:
        return "broken", f"{present}, but torch finds none{_runtime_says(reading)}"
    if all(card.kernel_driver for card in cards):
        return "absent", f"{present} on the PCI bus, but none was passed to this container (no node under /dev)"
    return "broken", f"{present} on the PCI bus, but the kernel driver is not loaded"
