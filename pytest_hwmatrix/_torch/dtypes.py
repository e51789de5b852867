"""Which dtypes a device computes in. Allocating proves nothing: several backends quietly narrow 64 bits to 32."""

from typing import Any

import torch

from pytest_hwmatrix._model.dtypes import DTYPES, FLOAT8, UNSUPPORTED
from pytest_hwmatrix._torch.devices import device_module
from pytest_hwmatrix._torch.facts import attempt
from pytest_hwmatrix._vendors.base import vendor_of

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
    vendor, api = vendor_of(backend), device_module(backend)
    return vendor.support(name, arch, lambda: attempt(lambda: vendor.runtime_says_native(api, name)))


def _computes_in(name: str, device: str) -> bool:
    dtype = getattr(torch, name)
    if name in FLOAT8:  # these have no elementwise kernels anywhere, only casts and matrix products
        return bool(torch.tensor([1.5]).to(device).to(dtype).to(torch.float32).item() == 1.5)
    if name in _TELLING_VALUES and torch.ones(1).to(device).to(dtype).dtype != dtype:
        return False  # Ascend adds in float64, but a cast to it gives float32
    value = True if name == "bool" else _TELLING_VALUES.get(name, 3)
    operand = torch.tensor([value], dtype=dtype).to(device)
    result = operand + operand
    return bool(result.dtype == dtype and result.cpu().item() == (True if name == "bool" else 2 * value))
