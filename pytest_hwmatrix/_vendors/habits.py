"""Each vendor's own answers to the questions of `Vendor`, and its machines."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_hwmatrix._model.inventory import Card, Device, Inventory, Source, is_older, known_to_driver
from pytest_hwmatrix._model.masks import by_index
from pytest_hwmatrix._model.needs import FLOAT8
from pytest_hwmatrix._vendors.base import ALL_BUT_FLOAT8, FP8, WIDE, Cooldown, Machine, Vendor

_CAPABILITIES = "NVIDIA architectures are capabilities such as 8.0"
_SEE_YOURS = "`hwmatrix show` prints a card's."
# As nvcc names them: sm_89, 90a, 120. A bare 10 or 12 is a major version.
_WITHOUT_ITS_DOT = re.compile(r"(?i)(?<![\w.])(?:sm_?|compute_)?([3-9]|1[0-9])([0-9])[af]?(?![\w.])")
# By CUDA's major version. Within one, a newer runtime runs on any driver from these on.
FIRST_DRIVER = {"11": "450.80.02", "12": "525", "13": "580"}
# Jetson parts run only code that was built for exactly them.
_NEEDS_OWN_KERNELS = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1))
_KERNEL = re.compile(r"(sm|compute)_(\d+)(\d)([a-z]?)")
_910B = Machine("8 Huawei Ascend 910B", 8, "Ascend910B2", 60.9, "Ascend910B2", links=lambda one, other: 1, lacks=WIDE)
# Those that torch-tpu has a topology for.
_WORLD_SIZES = {("v4", "v5p"): (1, 2, 4, 8), ("v5e", "v6e"): (1, 4, 8), ("v7",): (2, 4, 8)}
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")
_NATIVE_ON = {
    "bfloat16": ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"),
    **dict.fromkeys(FP8, ("gfx95", "gfx12")),
    **dict.fromkeys(_FNUZ, ("gfx94",)),
}
# HIP does not call all of these integrated.
_IN_RYZENS = ("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx115")


def cuda_visible(mask: str | None, uuids: Sequence[str | None]) -> list[int | None]:
    """The cards that a CUDA_VISIBLE_DEVICES value leaves, by the rules of torch's parser.

    An entry is a position in `uuids`, or None for a MIG slice. For a mask of indices only the
    length can be trusted, because CUDA's numbering need not be NVML's.
    """
    if mask is None:
        return list(range(len(uuids)))
    entries = mask.split(",")
    if entries[0].startswith("MIG-"):
        return [None for entry in entries if entry.startswith("MIG-")]
    visible: list[int | None] = []
    for entry in entries:
        position = _by_uuid(entry, uuids) if mask.startswith("GPU-") else by_index(entry, len(uuids))
        if position is None:
            break
        if position in visible:
            return []
        visible.append(position)
    return visible


def _by_uuid(entry: str, uuids: Sequence[str | None]) -> int | None:
    if not entry.startswith("GPU-"):
        return None
    matches = [position for position, uuid in enumerate(uuids) if uuid and uuid.startswith(entry)]
    # A lost card can't tell its UUID, so a name that nobody answers to may well be its name.
    matches = matches or [position for position, uuid in enumerate(uuids) if uuid is None]
    return matches[0] if len(matches) == 1 else None


def driver_fits_cuda(versions: Mapping[str, str | None]) -> bool | None:
    """Whether NVIDIA's driver is new enough for torch's CUDA. None if that is unknown."""
    major = (versions.get("cuda") or "").partition(".")[0]
    driver = versions.get("driver")
    newest_cuda = versions.get("driver_cuda")
    if driver and major in FIRST_DRIVER:
        return not is_older(driver, FIRST_DRIVER[major])
    if major and newest_cuda:
        return not is_older(newest_cuda, major)
    return None


def _kernel_runs_on(card: tuple[int, ...], built: str) -> bool:
    """Whether code that was built for a target such as sm_86 runs on a card of this capability."""
    match = _KERNEL.fullmatch(built)
    if match is None:
        return False
    kind, major, minor, suffix = match.groups()
    target = (int(major), int(minor))
    is_jetsons = kind == "sm" and (card in _NEEDS_OWN_KERNELS or target in _NEEDS_OWN_KERNELS)
    if suffix == "a" or is_jetsons:
        return target == card
    if kind == "compute" and not suffix:  # PTX is compiled on the spot
        return target <= card
    return target <= card and target[0] == card[0]


def _cube_mesh(one: int, other: int) -> int:
    """Two fully linked groups of four, and each GPU linked to its twin in the other group."""
    if one // 4 == other // 4:
        return 2 if (one % 4, other % 4) in ((0, 3), (1, 2), (2, 3)) else 1
    return 0 if other - one != 4 else 2 if one < 2 else 1


_MACHINES = {
    "t4": Machine("one NVIDIA T4", 1, "Tesla T4", 14.5, "7.5"),
    "l4": Machine("one NVIDIA L4", 1, "NVIDIA L4", 22.0, "8.9"),
    "a10g": Machine("one NVIDIA A10G", 1, "NVIDIA A10G", 22.0, "8.6"),
    "a100": Machine("one NVIDIA A100", 1, "NVIDIA A100-SXM4-80GB", 79.2, "8.0"),
    "h100": Machine("one NVIDIA H100", 1, "NVIDIA H100 80GB HBM3", 79.2, "9.0"),
    "rtx4090": Machine("one NVIDIA RTX 4090", 1, "NVIDIA GeForce RTX 4090", 23.5, "8.9"),
    "rtx4090x2": Machine(
        "2 NVIDIA RTX 4090 on PCIe, without peer access", 2, "NVIDIA GeForce RTX 4090", 23.5, "8.9"
    )._replace(peer_access=False),
    "rtx3090x4-bridged": Machine(
        "4 NVIDIA RTX 3090 in bridged pairs, 0-2 and 1-3", 4, "NVIDIA GeForce RTX 3090", 23.5, "8.6"
    )._replace(links=lambda one, other: 4 if other - one == 2 else 0, peer_access=False),
    "dgx1-v100x8": Machine(
        "8 NVIDIA V100 in a DGX-1 mesh, fully linked in fours", 8, "Tesla V100-SXM2-32GB", 31.7, "7.0"
    )._replace(links=_cube_mesh, peer_access=False),
    "a100x8": Machine("8 NVIDIA A100 on a switch", 8, "NVIDIA A100-SXM4-80GB", 79.2, "8.0")._replace(
        links=lambda one, other: 12, switched=True
    ),
    "h100x8": Machine("8 NVIDIA H100 on a switch", 8, "NVIDIA H100 80GB HBM3", 79.2, "9.0")._replace(
        links=lambda one, other: 18, switched=True
    ),
}


class Nvidia(Vendor):
    backend = "cuda"
    machines = {name: machine._replace(float8=FP8) for name, machine in _MACHINES.items()}
    versions = {"cuda": "12.6", "nccl": "2.29.3", "driver": "580.65.06", "driver_cuda": "13.0"}
    link_kinds = ("nvlink", "pcie")
    always_has = ALL_BUT_FLOAT8
    native_from = {"bfloat16": (8, 0), **dict.fromkeys(FP8, (8, 9))}
    kernel_advice = "Install a torch that covers the card: CUDA 12.6 wheels have 5.0 to 9.0, CUDA 13 has 7.5 and up."
    fault_advice = "Look for Xid errors in `dmesg`, check the card's power and seating, and reboot."
    display_drivers = ("nouveau", "NovaCore")

    def is_built_into(self, torch: Any) -> bool:
        """Decided by the build, since ROCm and vendors' shims also answer as `torch.cuda`."""
        return bool(torch.version.cuda and not torch.version.hip)

    def arch_mistake(self, pattern: str, is_specifier: bool) -> str | None:
        if is_specifier or re.fullmatch(r"[0-9.*?\[\]!-]*[.*][0-9.*?\[\]!-]*", pattern):
            return None
        return self.arch_misspelling(pattern) or f"{_CAPABILITIES}, so {pattern!r} can't match. {_SEE_YOURS}"

    def arch_misspelling(self, pattern: str) -> str | None:
        meant = _WITHOUT_ITS_DOT.sub(r"\1.\2", pattern)
        return None if meant == pattern else f"{_CAPABILITIES}, so write {meant!r} for {pattern!r}."

    def count_visible(self, masks: Mapping[str, str], uuids: Sequence[str | None]) -> int:
        return len(cuda_visible(masks.get("CUDA_VISIBLE_DEVICES"), uuids))

    def name_in_masks(self, inventory: Inventory, device: Device) -> str | None:
        """A MIG slice has its card's address, but a UUID of its own."""
        card = inventory.card_of(device)
        return card.uuid if card and card.uuid == device.uuid and not card.mig else None

    def uncounted(
        self, devices: Sequence[Device], cards: Mapping[int, Card], masks: Mapping[str, str], given: int
    ) -> list[Device]:
        """Cards that the mask allows, and that NVML lists or should list."""
        listed = {position: card for position, card in cards.items() if card.source == "nvml" or card.problem}
        if any(card.mig for card in listed.values()):
            return []  # a process sees slices then, not cards
        missing = self.count_visible(masks, [card.uuid for card in listed.values()]) - len(devices)
        taken = {device.card for device in devices}
        suspects = sorted((p for p in listed if p not in taken), key=lambda position: listed[position].problem is None)
        dropped = []
        for offset, position in enumerate(suspects[: max(0, missing)]):
            card = listed[position]
            # A healthy-looking suspect may merely be masked, unless there is no mask and every device is accounted for.
            if card.problem is None and ("CUDA_VISIBLE_DEVICES" in masks or None in taken):
                continue
            dropped.append(
                Device(
                    index=len(devices) + offset,
                    name=card.name,
                    uuid=card.uuid,
                    memory_bytes=card.memory_bytes,
                    arch=card.arch,
                    card=position,
                    problem=card.problem or "NVML lists it, but torch does not count it",
                )
            )
        return dropped

    def has_kernels(self, arch: str, torch_archs: Sequence[str]) -> bool:
        card = tuple(map(int, arch.split(".")))
        return any(_kernel_runs_on(card, built) for built in torch_archs)

    def lack_of_driver(self, source: Source, versions: Mapping[str, str | None]) -> tuple[str, str] | None:
        if source.state == "missing":
            return "the driver's library is missing", "Install it, or start the container with `--gpus all`"
        if driver_fits_cuda(versions) is False:
            found = f"driver {versions['driver']} is too old for this torch's CUDA {versions['cuda']}"
            return found, "Upgrade the driver, or install a torch for an older CUDA"
        return None

    def manager_failure(self, source: Source) -> str | None:
        return f"NVML failed: {source.detail}" if source.state in ("mismatch", "failed") else None

    def why_none_starts(self, cards: Sequence[Card], source: Source) -> str:
        if known_to_driver(cards):
            return "CUDA does not start"
        return f"{self.manager_failure(source) or 'the driver lists none'}, and CUDA does not start"

    def hint_if_absent(self, also_allowed: Callable[[str], bool], present: Sequence[str]) -> str:
        """ROCm answers as `torch.cuda`, so its users expect `cuda` to cover it."""
        if also_allowed("rocm") or "rocm" not in present:
            return ""
        return '. "cuda" means NVIDIA, and this machine has AMD GPUs: name "cuda", "rocm" for both vendors'


class Host(Vendor):
    backend = "cpu"
    machines = {"cpu": Machine("no accelerator")}
    always_has = ALL_BUT_FLOAT8
    may_emulate = ("float16", "bfloat16", *FLOAT8)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        import psutil

        return {
            "name": lambda: (
                (hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("cpu_name")) or "CPU"
            ),
            "arch": lambda: torch.cpu.get_capabilities().get("architecture"),
            "memory_bytes": lambda: psutil.virtual_memory().total,
        }

    def is_native(self, dtype: str, arch: str | None) -> bool | None:
        return False if dtype in FLOAT8 else None

    def runtime_says_native(self, api: Any, dtype: str) -> bool | None:
        suffix = {"float16": "fp16", "bfloat16": "bf16"}[dtype]
        return any(on is True and suffix in flag for flag, on in api.get_capabilities().items())


class Intel(Vendor):
    backend = "xpu"
    machines = {"intel-max1100": Machine("one Intel Data Center GPU Max 1100", 1, "Intel Data Center GPU Max 1100", 48)}

    def is_built_into(self, torch: Any) -> bool:
        return bool(getattr(torch.version, "xpu", None) or torch.xpu.is_available())

    def is_card(self, pci_address: str) -> bool:
        """Not integrated graphics: nearly every Intel laptop has it, and torch supports few."""
        return not pci_address.startswith("0000:00:02.")

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        return {"arch": lambda: str(torch.xpu.get_device_properties(index).architecture)}

    def runtime_says_native(self, api: Any, dtype: str) -> bool | None:
        return bool(api.is_bf16_supported(including_emulation=False)) if dtype == "bfloat16" else None


class Apple(Vendor):
    backend = "mps"
    machines = {"apple-m2": Machine("Apple M2 with 16 GB", 1, "Apple M2", 10.6, "Apple M2", lacks=(*WIDE, *FLOAT8))}
    fault_advice = "Close other programs that use the GPU, update macOS and torch, and restart the Mac."

    def is_built_into(self, torch: Any) -> bool:
        return bool(torch.backends.mps.is_built())

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        return {
            **dict.fromkeys(("name", "arch"), lambda: str(torch.backends.mps.get_name())),
            "memory_bytes": lambda: int(torch.mps.recommended_max_memory()),
            "kind": lambda: "virtual" if _is_virtual_machine() else None,
        }

    def is_native(self, dtype: str, arch: str | None) -> bool | None:
        chip = re.match(r"Apple M([0-9]+)", arch or "")
        return int(chip[1]) >= 2 if chip and dtype == "bfloat16" else None

    def why_unused(self, device: Device, torch_archs: Sequence[str]) -> str | None:
        """As on GitHub's hosted Macs. Some virtual machines do have a GPU that works."""
        if device.kind == "virtual" and device.busy:
            return "this virtual machine advertises an Apple GPU, but gives it no memory"
        return None


def _is_virtual_machine() -> bool:
    import subprocess

    command = [shutil.which("sysctl") or "/usr/sbin/sysctl", "-n", "kern.hv_vmm_present"]
    return subprocess.run(command, capture_output=True, check=False).stdout.strip() == b"1"


class Gaudi(Vendor):
    backend = "hpu"
    machines = {"gaudi2x8": Machine("8 Intel Gaudi 2", 8, "GAUDI2", 94.6, "GAUDI2", lacks=(*WIDE, "int64"))}
    fault_advice = (
        "See with `hl-smi` whether another process holds the card. In a container with fewer than 8 cards, set "
        "HABANA_VISIBLE_MODULES to the ids that `hl-smi -Q module_id -f csv` prints."
    )

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        """Its properties are one string of key=value pairs, in which `device_type` is an enum's number."""

        def memory() -> int:
            return int(re.findall(r"dramSize\s*=\s*(\w+)", str(torch.hpu.get_device_properties(index)))[0], 0)

        return {"memory_bytes": memory, "arch": lambda: str(torch.hpu.get_device_name(index))}

    def offered(self, system_root: Path) -> list[str]:
        """sysfs shows all of the host's cards, and /dev only ours."""
        nodes = (system_root / "dev/accel").glob("accel[0-9]*")
        try:
            files = [system_root / "sys/class/accel" / node.name / "device/module_id" for node in nodes]
            return [str(module) for module in sorted(int(file.read_bytes()) for file in files if file.exists())]
        except (OSError, ValueError):  # a card that is being reset does not answer
            return []


class Ascend(Vendor):
    backend = "npu"
    machines = {"ascend910bx8": _910B}
    link_kinds = ("hccs", "pcie")
    fault_advice = "Run `npu-smi info`, read the logs under ~/ascend/log, and reset the card or reboot."
    # With the task queue on, an operator that refuses a dtype can stop the queue for good.
    probe_variables = {"TASK_QUEUE_ENABLE": "0"}
    cooldown = Cooldown("EJ0001", 10.0)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        """Its major and minor exist but are None. The name is the chip's model."""
        return {"arch": lambda: str(torch.npu.get_device_properties(index).name)}


class Cambricon(Vendor):
    backend = "mlu"
    native_from = {"bfloat16": (5, 0)}


class MooreThreads(Vendor):
    backend = "musa"
    native_from = {"bfloat16": (2, 2)}


class Google(Vendor):
    backend = "tpu"
    fault_advice = "Stop any other process that uses the TPU, and read the logs under /tmp/tpu_logs."

    def is_passed_through(self, card: Card) -> bool:
        """Its own runtime reaches a TPU through VFIO."""
        return False

    def world_sizes(self, arch: str | None) -> tuple[int, ...] | None:
        return next((sizes for archs, sizes in _WORLD_SIZES.items() if (arch or "").startswith(archs)), None)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        return {"arch": lambda: re.findall(r"^TPU\s*(.*)", torch.tpu.get_device_properties(index).name)[0].strip()}


class Amd(Vendor):
    backend = "rocm"
    machines = {
        "mi300x8": Machine(
            "8 AMD MI300X joined by XGMI",
            8,
            "AMD Instinct MI300X",
            191.9,
            "gfx942",
            links=lambda one, other: 1,
            float8=_FNUZ,
        )
    }
    versions = {"hip": "7.0", "nccl": "2.26.6"}
    link_kinds = ("xgmi", "unknown")
    always_has = ALL_BUT_FLOAT8
    kernel_advice = "Install a ROCm build of torch that lists this architecture."
    fault_advice = "Look for amdgpu's errors in `dmesg`, check the card's power and seating, and reboot."
    display_drivers = ("radeon",)
    # "XX", for a card without a serial number.
    placeholder_uuid = "58580000-0000-0000-0000-000000000000"

    def is_built_into(self, torch: Any) -> bool:
        return bool(torch.version.hip)

    def is_in_processor(self, pci_device_id: str) -> bool:
        """In the table of Linux's amdgpu driver, the ids of cards run from 6600 to 75xx. All others are APUs."""
        return not pci_device_id.startswith(("6", "7"))

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        def arch() -> str:
            """Its major and minor only mimic CUDA's."""
            return str(torch.cuda.get_device_properties(index).gcnArchName).split(":")[0]

        def is_integrated() -> bool:
            return arch().startswith(_IN_RYZENS) or bool(torch.cuda.get_device_properties(index).is_integrated)

        return {"arch": arch, "kind": lambda: "integrated" if is_integrated() else None}

    def is_native(self, dtype: str, arch: str | None) -> bool | None:
        """`is_bf16_supported` is always true here."""
        return None if arch is None else arch.startswith(_NATIVE_ON[dtype])

    def has_kernels(self, arch: str, torch_archs: Sequence[str]) -> bool:
        return arch in (entry.partition(":")[0] for entry in torch_archs)

    def why_unused(self, device: Device, torch_archs: Sequence[str]) -> str | None:
        if device.kind == "integrated" and torch_archs and not self.has_kernels(str(device.arch), torch_archs):
            return f"it is the processor's own GPU, and this torch has no kernels for {device.arch}"
        return None

    def arch_mistake(self, pattern: str, is_specifier: bool) -> str | None:
        return f"AMD architectures are names, so {pattern!r} can't match; give a glob." if is_specifier else None

    def arch_misspelling(self, pattern: str) -> str | None:
        if pattern.lower().startswith(("g", "*", "?", "[")):
            return None
        return f"AMD architectures are names like gfx942, so {pattern!r} can't match. `hwmatrix show` prints a card's."
