"""Apple."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._model.dtypes import FLOAT8
from pytest_hwmatrix._vendors.base import WIDE, Machine, Vendor


class Apple(Vendor):
    machines = {"apple-m2": Machine("Apple M2 with 16 GB", 1, "Apple M2", 10.6, "Apple M2", lacks=(*WIDE, *FLOAT8))}

    def is_built_into(self, torch: Any) -> bool:
        return bool(torch.backends.mps.is_built())

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        chip = dict.fromkeys(("name", "arch"), lambda: str(torch.backends.mps.get_name()))
        return {**chip, "memory_bytes": lambda: int(torch.mps.recommended_max_memory())}
