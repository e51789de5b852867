"""AMD."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_hwmatrix._vendors.base import FP8, Machine, Vendor

_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")
_NATIVE_ON = {
    "bfloat16": ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"),
    **dict.fromkeys(FP8, ("gfx95", "gfx12")),
    **dict.fromkeys(_FNUZ, ("gfx94",)),
}


class Amd(Vendor):
    machines = {
        "mi300x8": Machine(
            "8 AMD MI300X joined by XGMI",
            8,
            "AMD Instinct MI300X",
            191.9,
            "gfx942",
            links=lambda one, other: 1,
            native=("bfloat16", *_FNUZ),
        )
    }
    versions = {"hip": "7.0", "nccl": "2.26.6"}
    link_kinds = ("xgmi", "unknown")
    kernel_advice = "Install a ROCm build of torch that lists this architecture."

    def is_built_into(self, torch: Any) -> bool:
        return bool(torch.version.hip)

    def facts(self, torch: Any, index: int) -> Mapping[str, Callable[[], Any]]:
        """Its major and minor only mimic CUDA's."""
        return {"arch": lambda: str(torch.cuda.get_device_properties(index).gcnArchName).split(":")[0]}

    def is_native(self, api: Any, dtype: str, arch: str | None) -> bool | None:
        """`is_bf16_supported` is always true here."""
        return super().is_native(api, dtype, arch) if arch is None else arch.startswith(_NATIVE_ON[dtype])

    def arch_mistake(self, pattern: str, is_specifier: bool) -> str | None:
        return f"AMD architectures are names, so {pattern!r} can't match; give a glob." if is_specifier else None
