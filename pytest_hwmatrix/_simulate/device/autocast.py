"""Autocast on the simulated device, for the common operators of torch's CUDA lists."""

import functools
from typing import Any

import torch

from pytest_hwmatrix._simulate.device.operators import aten_operator
from pytest_hwmatrix._torch import private

_KEY = "AutocastPrivateUse1"
_LOWER_PRECISION = (
    *("linear", "matmul", "mm", "bmm", "addmm", "addbmm", "baddbmm", "mv", "addmv", "einsum", "prelu"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
    "scaled_dot_product_attention",
)
_FULL_PRECISION = (
    *("softmax.int", "log_softmax.int", "layer_norm", "group_norm", "exp", "log", "rsqrt", "cumsum"),
    *("cross_entropy_loss", "nll_loss", "mse_loss", "l1_loss", "kl_div", "binary_cross_entropy_with_logits"),
)

_WIDEST = ("dot", "grid_sampler", "addcmul", "addcdiv", "atan2", "bilinear", "cross", "scatter_add", "tensordot")


def register_autocast(device_type: str, everything: Any, aten: Any) -> None:
    everything.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in (*_LOWER_PRECISION, *_FULL_PRECISION, *_WIDEST):
        aten.impl(name, functools.partial(_run, device_type, name), _KEY)


def _run(device_type: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    def is_eligible(value: Any) -> bool:
        ours = isinstance(value, torch.Tensor) and value.device.type == device_type
        return bool(ours and value.is_floating_point() and value.dtype != torch.float64)

    def cast(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cast(item) for item in value]
        return value.to(dtype) if is_eligible(value) else value

    all_narrow = all(value.dtype != torch.float32 for value in filter(is_eligible, args))
    lower = name in _LOWER_PRECISION or (name in _WIDEST and all_narrow)
    dtype = torch.get_autocast_dtype(device_type) if lower else torch.float32
    with private.without_autocast():
        return aten_operator(name)(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})
