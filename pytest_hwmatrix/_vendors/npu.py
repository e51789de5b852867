"""Huawei's Ascend."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._vendors.base import WIDE, Machine, Vendor


class Ascend(Vendor):
    machines = {"ascend910bx8": Machine("8 Huawei Ascend 910B", 8, "Ascend910B2", 60.9, "Ascend910B2", lacks=WIDE)}

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        """Its major and minor exist but are None. The name is the chip's model."""
        return {"arch": lambda: str(torch.npu.get_device_properties(index).name)}
