"""Autocast for a device written in Python, by the lists of operators in torch's own header."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.installed_torch import torch_headers

__tracebackhide__ = True
_KEY = "AutocastPrivateUse1"
#: A macro that lists the operators of one policy, such as LOWER_PRECISION_FP.
_POLICY_MACRO = re.compile(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)")
#: An entry of such a list: `_(name)`, `_(name, overload)` or `"name.overload"`.
_ENTRY = re.compile(r'_\((\w+)(?:, (\w+))?\)|"([\w.]+)"')


def register_autocast(device_type: str, everything: Any, aten: Any) -> None:
    """Add the autocast kernels to the library for all namespaces, and to that for `aten`."""
    everything.fallback(torch.library.fallthrough_kernel, _KEY)
    for name, policy in _policies():
        aten.impl(name, functools.partial(_run_with_casts, device_type, policy, name), _KEY)
    aten.impl("binary_cross_entropy", _reject_binary_cross_entropy, _KEY)


def _policies() -> Iterator[tuple[str, str]]:
    """Yield the name and the policy of each operator that autocast covers."""
    header = (torch_headers() / "ATen/autocast_mode.h").read_text(encoding="utf-8")
    for policy, entries in _POLICY_MACRO.findall(header):
        for parts in _ENTRY.findall(entries):
            yield ".".join(filter(None, parts)), policy


def _reject_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, on the values before the sigmoid."
    )


def _run_with_casts(device_type: str, policy: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Cast an operator's floating-point arguments on the device as its policy says, and run it."""

    def is_eligible(value: Any) -> bool:
        is_on_device = isinstance(value, torch.Tensor) and value.device.type == device_type
        return bool(is_on_device and value.is_floating_point() and value.dtype != torch.float64)

    def cast(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cast(item) for item in value]
        return value.to(dtype) if is_eligible(value) else value

    all_narrow = all(value.dtype != torch.float32 for value in filter(is_eligible, args))
    is_lowered = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and all_narrow)
    dtype = torch.get_autocast_dtype(device_type) if is_lowered else torch.float32
    with torch_internals.without_autocast():
        cast_args = [cast(value) for value in args]
        cast_kwargs = {key: cast(value) for key, value in kwargs.items()}
        return torch_internals.aten_operator(name)(*cast_args, **cast_kwargs)
