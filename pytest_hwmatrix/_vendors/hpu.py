"""Intel's Gaudi."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytest_hwmatrix._vendors.base import WIDE, Machine, Vendor


class Gaudi(Vendor):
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
