"""Autocast by CUDA's rules, which are read from the header that torch ships."""

import functools
import re
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import private
from pytest_hwmatrix._simulate.device.aliases import aten_operator
from pytest_hwmatrix._simulate.installed_torch import torch_headers

__tracebackhide__ = True
_KEY = "AutocastPrivateUse1"


def register_autocast(device_type: str, everything: Any, aten: Any) -> None:
    everything.fallback(torch.library.fallthrough_kernel, _KEY)
    header = (torch_headers() / "ATen/autocast_mode.h").read_text(encoding="utf-8")
    for policy, body in re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)", header):
        for parts in re.findall(r'_\((\w+)(?:, (\w+))?\)|"([\w.]+)"', body):
            name = ".".join(filter(None, parts))
            aten.impl(name, functools.partial(_run, device_type, policy, name), _KEY)
    aten.impl("binary_cross_entropy", _refuse_binary_cross_entropy, _KEY)


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, on the values before the sigmoid."
    )


def _run(device_type: str, policy: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    def is_eligible(value: Any) -> bool:
        ours = isinstance(value, torch.Tensor) and value.device.type == device_type
        return bool(ours and value.is_floating_point() and value.dtype != torch.float64)

    def cast(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cast(item) for item in value]
        return value.to(dtype) if is_eligible(value) else value

    all_narrow = all(value.dtype != torch.float32 for value in filter(is_eligible, args))
    lower = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and all_narrow)
    dtype = torch.get_autocast_dtype(device_type) if lower else torch.float32
    with private.without_autocast():
        return aten_operator(name)(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})
