"""The host."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._model.dtypes import FLOAT8
from pytest_hwmatrix._vendors.base import ALL_BUT_FLOAT8, Machine, Vendor


class Host(Vendor):
    machines = {"cpu": Machine("no accelerator")}
    always_has = ALL_BUT_FLOAT8
    may_emulate = ("float16", "bfloat16", *FLOAT8)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        import psutil

        return {
            "name": lambda: (
                (hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("cpu_name")) or "CPU"
            ),
            "arch": lambda: torch.cpu.get_capabilities().get("architecture"),
            "memory_bytes": lambda: psutil.virtual_memory().total,
        }

    def is_native(self, dtype: str, arch: str | None) -> bool | None:
        return False if dtype in FLOAT8 else None

    def runtime_says_native(self, api: Any, dtype: str) -> bool | None:
        suffix = {"float16": "fp16", "bfloat16": "bf16"}[dtype]
        return any(on is True and suffix in flag for flag, on in api.get_capabilities().items())
