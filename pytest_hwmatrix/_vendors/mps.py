"""Apple."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pytest_hwmatrix._model.dtypes import FLOAT8
from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._vendors.base import WIDE, Machine, Vendor


class Apple(Vendor):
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
