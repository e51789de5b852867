"""Intel's GPUs."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._vendors.base import Machine, Vendor


class Intel(Vendor):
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
