"""The host, and the vendors whose habits take few words."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._model.needs import FLOAT8
from pytest_hwmatrix._vendors.base import ALL_BUT_FLOAT8, WIDE, Cooldown, Machine, Vendor

_910B = Machine("8 Huawei Ascend 910B", 8, "Ascend910B2", 60.9, "Ascend910B2", links=lambda one, other: 1, lacks=WIDE)
# Those that torch-tpu has a topology for.
_WORLD_SIZES = {("v4", "v5p"): (1, 2, 4, 8), ("v5e", "v6e"): (1, 4, 8), ("v7",): (2, 4, 8)}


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

    def why_unused(self, device: Device, torch_archs: Sequence[str], *, beside_a_card: bool) -> str | None:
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

    def world_sizes(self, arch: str | None) -> tuple[int, ...] | None:
        return next((sizes for archs, sizes in _WORLD_SIZES.items() if (arch or "").startswith(archs)), None)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        return {"arch": lambda: re.findall(r"^TPU\s*(.*)", torch.tpu.get_device_properties(index).name)[0].strip()}
