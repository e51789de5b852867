"""Which dtypes a device computes in. Allocating proves nothing: several backends quietly narrow 64 bits to 32."""

from typing import Any

import torch

from pytest_hwmatrix._model.dtypes import DTYPES, EMULATED, FLOAT8, NATIVE, SUPPORTED, UNSUPPORTED
from pytest_hwmatrix._torch.devices import device_module
from pytest_hwmatrix._torch.facts import attempt

# Doubling these is exact in the dtype itself, and wrong in the next narrower one.
_TELLING_VALUES: dict[str, Any] = {"float64": 1 + 2**-40, "complex128": 1 + 2**-40, "int64": 2**40 + 1}


def read_dtypes(backend: str, device: str, arch: str | None) -> dict[str, str]:
    support = {}
    for name in DTYPES:
        try:
            works = _computes_in(name, device)
        except Exception as error:
            if "out of memory" in str(error).lower():
                continue  # says nothing about the dtype
            works = False
        support[name] = _level(backend, name, arch) if works else UNSUPPORTED
    return support


def _level(backend: str, name: str, arch: str | None) -> str:
    native = attempt(lambda: _is_native(backend, name, arch))
    return SUPPORTED if native is None else NATIVE if native else EMULATED


def _computes_in(name: str, device: str) -> bool:
    dtype = getattr(torch, name)
    if name in FLOAT8:  # these have no elementwise kernels anywhere, only casts and matrix products
        return bool(torch.tensor([1.5]).to(device).to(dtype).to(torch.float32).item() == 1.5)
    value = True if name == "bool" else _TELLING_VALUES.get(name, 3)
    operand = torch.tensor([value], dtype=dtype).to(device)
    result = operand + operand
    return bool(result.dtype == dtype and result.cpu().item() == (True if name == "bool" else 2 * value))


def _is_native(backend: str, name: str, arch: str | None) -> bool | None:
    if name not in ("float16", "bfloat16", *FLOAT8):
        return True
    if backend == "cpu":
        flags = torch.cpu.get_capabilities()
        suffix = {"float16": "fp16", "bfloat16": "bf16"}.get(name)
        return suffix is not None and any(on is True and suffix in flag for flag, on in flags.items())
    if name == "float16":
        return True
    if backend == "rocm" and arch is not None:  # is_bf16_supported is always true there
        return arch.startswith(_AMD_NATIVE[name])
    if backend in _NATIVE_FROM and arch is not None:
        first = _NATIVE_FROM[backend].get(name)
        return first is not None and tuple(map(int, arch.split("."))) >= first
    if name in FLOAT8:
        return None
    if backend == "xpu":
        return bool(torch.xpu.is_bf16_supported(including_emulation=False))
    return bool(device_module(backend).is_bf16_supported())


_NATIVE_FROM = {
    "cuda": {"bfloat16": (8, 0), "float8_e4m3fn": (8, 9), "float8_e5m2": (8, 9)},
    "mlu": {"bfloat16": (5, 0)},
    "musa": {"bfloat16": (2, 2)},
}
_AMD_NATIVE = {
    "bfloat16": ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), ("gfx95", "gfx12")),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz"), ("gfx94",)),
}
