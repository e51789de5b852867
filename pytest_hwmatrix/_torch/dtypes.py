"""Which dtypes a device computes in. Allocating proves nothing: several backends quietly narrow 64 bits to 32."""

from typing import Any

import torch

from pytest_hwmatrix._model.dtypes import DTYPES, FLOAT8, UNSUPPORTED
from pytest_hwmatrix._torch.devices import device_module, says_busy
from pytest_hwmatrix._torch.facts import attempt
from pytest_hwmatrix._vendors.base import vendor_of

# Doubling these is exact in the dtype itself, and wrong in the next narrower one.
_TELLING_VALUES: dict[str, Any] = {"float64": 1 + 2**-40, "complex128": 1 + 2**-40, "int64": 2**40 + 1}


class _NarrowedError(Exception):
    """The result is what a narrower dtype might give."""


def read_dtypes(backend: str, device: str, arch: str | None) -> dict[str, str]:
    """Raises what the device does, unless that is a refusal of the dtype."""
    vendor, support = vendor_of(backend), {}
    for name in DTYPES:
        is_expected = name in vendor.always_has or (name in vendor.may_emulate and bool(vendor.is_native(name, arch)))
        try:
            _compute_in(name, device)
        except Exception as error:
            if not _is_refusal(error, is_expected=is_expected):
                raise
            support[name] = UNSUPPORTED
        else:
            support[name] = _level(backend, name, arch)
    return support


def _is_refusal(error: Exception, *, is_expected: bool) -> bool:
    if isinstance(error, TypeError | NotImplementedError):
        return True
    is_fault = isinstance(error, ArithmeticError | torch.AcceleratorError) or says_busy(error)
    # Most vendors refuse a dtype with a plain RuntimeError, or narrow it without a word.
    return not (is_expected or is_fault)


def _level(backend: str, name: str, arch: str | None) -> str:
    vendor, api = vendor_of(backend), device_module(backend)
    return vendor.support(name, arch, lambda: attempt(lambda: vendor.runtime_says_native(api, name)))


def _compute_in(name: str, device: str) -> None:
    dtype = getattr(torch, name)
    if name in FLOAT8:  # these have no elementwise kernels anywhere, only casts and matrix products
        result, expected = torch.tensor([1.5]).to(device).to(dtype).to(torch.float32), 1.5
    else:
        value = True if name == "bool" else _TELLING_VALUES.get(name, 3)
        operand = torch.tensor([value], dtype=dtype).to(device)
        result, expected = operand + operand, True if name == "bool" else 2 * value
        # Ascend adds in float64, but a cast to it gives float32.
        if result.dtype != dtype or (name in _TELLING_VALUES and torch.ones(1).to(device).to(dtype).dtype != dtype):
            raise _NarrowedError(f"{name} came out as another dtype")
    if (found := result.cpu().item()) != expected:
        kind = _NarrowedError if name in _TELLING_VALUES else ArithmeticError
        raise kind(f"in {name}, a result came out as {found}, not {expected}")
