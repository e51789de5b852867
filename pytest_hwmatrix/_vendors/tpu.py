"""Google."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._vendors.base import Vendor

# Those that torch-tpu has a topology for.
_WORLD_SIZES = {("v4", "v5p"): (1, 2, 4, 8), ("v5e", "v6e"): (1, 4, 8), ("v7",): (2, 4, 8)}


class Google(Vendor):
    fault_advice = "Stop any other process that uses the TPU, and read the logs under /tmp/tpu_logs."

    def world_sizes(self, arch: str | None) -> tuple[int, ...] | None:
        return next((sizes for archs, sizes in _WORLD_SIZES.items() if (arch or "").startswith(archs)), None)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        return {"arch": lambda: re.findall(r"^TPU\s*(.*)", torch.tpu.get_device_properties(index).name)[0].strip()}
