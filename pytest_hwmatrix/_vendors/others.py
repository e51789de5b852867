"""The CPU, and the vendors that differ from CUDA's API in only a few habits."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._model.masks import MANY
from pytest_hwmatrix._model.needs import FLOAT8
from pytest_hwmatrix._vendors.base import ALL_BUT_FLOAT8, WIDE, Machine, MaskedDevice, Vendor

_910B = Machine("8 Huawei Ascend 910B", 8, "Ascend910B2", 60.9, "Ascend910B2", links=lambda one, other: 1, lacks=WIDE)
# After ranks were killed, HCCL's helper process lingers for about this many seconds. A new start fails with this code.
_HCCL_LINGERS = 10.0
_HCCL_STILL_RUNNING = "EJ0001"
_TILE = re.compile(r"[0-9]+\.[0-9]+")


class Host(Vendor):
    """The CPU."""

    backend = "cpu"
    machines = {"cpu": Machine("no accelerator")}
    always_has = ALL_BUT_FLOAT8
    may_emulate = ("float16", "bfloat16", *FLOAT8)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        import psutil

        def name() -> str:
            capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
            return str(capabilities.get("cpu_name") or "CPU")

        return {
            "name": name,
            "arch": lambda: torch.cpu.get_capabilities().get("architecture"),
            "memory_bytes": lambda: psutil.virtual_memory().total,
        }

    def is_native(self, dtype: str, arch: str | None) -> bool | None:
        return False if dtype in FLOAT8 else None

    def runtime_says_native(self, api: Any, dtype: str) -> bool | None:
        suffix = {"float16": "fp16", "bfloat16": "bf16"}[dtype]
        return any(value is True and suffix in flag for flag, value in api.get_capabilities().items())


class Intel(Vendor):
    """Intel's GPUs, as an XPU build of torch shows them."""

    backend = "xpu"
    machines = {"intel-max1100": Machine("one Intel Data Center GPU Max 1100", 1, "Intel Data Center GPU Max 1100", 48)}

    def is_built_into(self, torch: Any) -> bool:
        return bool(getattr(torch.version, "xpu", None) or torch.xpu.is_available())

    def is_card(self, pci_address: str) -> bool:
        # This is the place of integrated graphics. Nearly every Intel laptop has that, and torch supports few.
        return not pci_address.startswith("0000:00:02.")

    def count_cards_by_nodes(self, nodes: int) -> int | None:
        return None

    def nodes_are_its_own(self) -> bool:
        return False  # every vendor's GPU has a node under /dev/dri

    def devices_on(self, cards: int) -> int | None:
        return None  # each tile of a card may be a device

    def apply_mask(self, variable: str, value: str, offered: Sequence[MaskedDevice]) -> Sequence[MaskedDevice]:
        if ":" in value:  # the selector has a syntax of its own, as in level_zero:*
            return offered
        if variable not in self._spec.outer_masks:
            return super().apply_mask(variable, value, offered)
        left: list[MaskedDevice] = []
        for device in self.named_by_mask(value, offered):
            if device in left:
                break
            left.append(device)
        return left

    def named_by_mask(self, value: str, offered: Sequence[MaskedDevice]) -> Iterator[MaskedDevice]:
        return super().named_by_mask(value, range(MANY))  # there are more tiles than cards

    def is_device_name(self, entry: str) -> bool:
        return bool(_TILE.fullmatch(entry)) or super().is_device_name(entry)

    def can_mask_ranks(self) -> bool:
        return False

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        return {"arch": lambda: str(torch.xpu.get_device_properties(index).architecture)}

    def runtime_says_native(self, api: Any, dtype: str) -> bool | None:
        return bool(api.is_bf16_supported(including_emulation=False)) if dtype == "bfloat16" else None


class Apple(Vendor):
    """Apple Silicon's GPU."""

    backend = "mps"
    machines = {"apple-m2": Machine("Apple M2 with 16 GB", 1, "Apple M2", 10.6, "Apple M2", lacks=(*WIDE, *FLOAT8))}
    fault_advice = "Close other programs that use the GPU, update macOS and torch, and restart the Mac."

    def is_built_into(self, torch: Any) -> bool:
        return bool(torch.backends.mps.is_built())

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        def chip() -> str:
            return str(torch.backends.mps.get_name())

        return {
            "name": chip,
            "arch": chip,
            "memory_bytes": lambda: int(torch.mps.recommended_max_memory()),
            "kind": lambda: "virtual" if _is_virtual_machine() else None,
        }

    def is_native(self, dtype: str, arch: str | None) -> bool | None:
        chip = re.match(r"Apple M([0-9]+)", arch or "")
        if chip is None or dtype != "bfloat16":
            return None
        return int(chip[1]) >= 2

    def why_unused(self, device: Device, torch_archs: Sequence[str]) -> str | None:
        # This is so on GitHub's hosted Macs. Some virtual machines do have a GPU that works.
        if device.kind == "virtual" and device.busy:
            return "this virtual machine advertises an Apple GPU, but gives it no memory"
        return None

    def is_fork_safe(self) -> bool:
        return False

    def memory_query(self) -> str:
        return "current_allocated_memory"


def _is_virtual_machine() -> bool:
    import subprocess

    command = [shutil.which("sysctl") or "/usr/sbin/sysctl", "-n", "kern.hv_vmm_present"]
    return subprocess.run(command, capture_output=True, check=False).stdout.strip() == b"1"


class Ascend(Vendor):
    """Huawei's Ascend cards, as torch-npu shows them."""

    backend = "npu"
    machines = {"ascend910bx8": _910B}
    fast_link_kind = "hccs"
    slow_link_kind = "pcie"
    fault_advice = "Run `npu-smi info`, read the logs under ~/ascend/log, and reset the card or reboot."
    # With the task queue on, an operator that rejects a dtype can stop the queue for good.
    probe_variables = {"TASK_QUEUE_ENABLE": "0"}

    def apply_mask(self, variable: str, value: str, offered: Sequence[MaskedDevice]) -> Sequence[MaskedDevice]:
        """List the devices that a mask leaves. One that does not ascend hides them all."""
        left = super().apply_mask(variable, value, offered)
        numbers = [device for device in left if isinstance(device, int)]
        return left if numbers == sorted(numbers) else []

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        # The major and minor of its properties exist, but are None. The name is the chip's model.
        return {"arch": lambda: str(torch.npu.get_device_properties(index).name)}

    def needs_check_after_test(self, *, has_failed: bool) -> bool:
        # It raises once, which the test may catch, and from then on drops operators without a word.
        return True

    def needs_orderly_exit(self) -> bool:
        return True

    def seconds_until_start(self, since_kill: float) -> float:
        return max(0.0, _HCCL_LINGERS - since_kill)

    def early_start_code(self, errors: Iterable[str]) -> str | None:
        return _HCCL_STILL_RUNNING if any(_HCCL_STILL_RUNNING in error for error in errors) else None


class Cambricon(Vendor):
    """Cambricon's cards, as torch-mlu shows them."""

    backend = "mlu"
    native_from = {"bfloat16": (5, 0)}


class MooreThreads(Vendor):
    """Moore Threads' GPUs, as torch-musa shows them."""

    backend = "musa"
    native_from = {"bfloat16": (2, 2)}
