"""Google."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._vendors.base import Vendor


class Google(Vendor):
    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        return {"arch": lambda: re.findall(r"^TPU\s*(.*)", torch.tpu.get_device_properties(index).name)[0].strip()}
