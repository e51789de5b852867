"""Intel's Gaudi."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._vendors.base import WIDE, Machine, Vendor


class Gaudi(Vendor):
    machines = {"gaudi2x8": Machine("8 Intel Gaudi 2", 8, "GAUDI2", 94.6, lacks=(*WIDE, "int64"))}

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        def field(name: str) -> str:
            """Its properties are one string of key=value pairs."""
            text = str(torch.hpu.get_device_properties(index))
            return str(dict(re.findall(r"(\w+)\s*=\s*([^\s,;()]+)", text))[name])

        return {"memory_bytes": lambda: int(field("dramSize"), 0), "arch": lambda: field("device_type")}
