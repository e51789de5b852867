"""Huawei's Ascend."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._vendors.base import WIDE, Lingering, Machine, Vendor

_910B = Machine("8 Huawei Ascend 910B", 8, "Ascend910B2", 60.9, "Ascend910B2", links=lambda one, other: 1, lacks=WIDE)


class Ascend(Vendor):
    machines = {"ascend910bx8": _910B}
    link_kinds = ("hccs", "pcie")
    fault_advice = "Run `npu-smi info`, read the logs under ~/ascend/log, and reset the card or reboot."
    # With the task queue on, an operator that refuses a dtype can stop the queue for good.
    probe_variables = {"TASK_QUEUE_ENABLE": "0"}
    lingering = Lingering("EJ0001", 10.0)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        """Its major and minor exist but are None. The name is the chip's model."""
        return {"arch": lambda: str(torch.npu.get_device_properties(index).name)}
