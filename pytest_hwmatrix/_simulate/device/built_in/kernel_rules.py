"""What a card's kernels do that the CPU's don't: refuse in deterministic mode, make the host wait, assert late.

A test gets a call's arguments by name. Where torch's source leaves doubt, there is no rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

__tracebackhide__ = True
_Test = Callable[[dict[str, Any]], bool]


class Alert(NamedTuple):
    #: The words by which the installed torch lists it, in the documentation of `use_deterministic_algorithms`.
    listed_as: str
    kernel: str
    applies: _Test = lambda given: True


#: The kernels' names and conditions are those of `test_nondeterministic_alert_*` in torch's test/test_torch.py.
#: `put_` without `accumulate` and the unpoolings object on the CPU too. The list still has `cumsum` and
#: ReflectionPad2d, for which the tests expect no alert.
_ALERTS = {
    "avg_pool3d_backward": Alert("nn.AvgPool3d", "avg_pool3d_backward_cuda"),
    "_adaptive_avg_pool2d_backward": Alert("AdaptiveAvgPool2d", "adaptive_avg_pool2d_backward_cuda"),
    "_adaptive_avg_pool3d_backward": Alert("AdaptiveAvgPool3d", "adaptive_avg_pool3d_backward_cuda"),
    "adaptive_max_pool2d_backward": Alert("AdaptiveMaxPool2d", "adaptive_max_pool2d_backward_cuda"),
    "fractional_max_pool2d_backward": Alert("FractionalMaxPool2d", "fractional_max_pool2d_backward_cuda"),
    "fractional_max_pool3d_backward": Alert("FractionalMaxPool3d", "fractional_max_pool3d_backward_cuda"),
    **{
        f"upsample_{mode}{dimensions}d_backward": Alert(
            f"``{mode}``", f"upsample_{mode}{dimensions}d_backward_out_cuda"
        )
        for mode, dimensions in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3))
    },
    "reflection_pad1d_backward": Alert("ReflectionPad1d", "reflection_pad1d_backward_out_cuda"),
    "reflection_pad3d_backward": Alert("ReflectionPad3d", "reflection_pad3d_backward_out_cuda"),
    # NLLLoss2d.cu: only the reduction uses atomic additions.
    "nll_loss2d_forward": Alert(
        "NLLLoss", "nll_loss2d_forward_out_cuda_template", lambda given: given["reduction"] != 0
    ),
    # cuDNN's is deterministic, and takes targets of int32.
    "_ctc_loss_backward": Alert(
        "CTCLoss", "ctc_loss_backward_gpu", lambda given: given["targets"].dtype != torch.int32
    ),
    "_embedding_bag_dense_backward": Alert(
        "mode='max'", "embedding_bag_backward_cuda_max", lambda given: given["mode"] == 2
    ),
    "put_": Alert("put_` when ``accumulate=True``", "put_", lambda given: given["accumulate"]),
    "histc": Alert("histc", "_histc_cuda with floating point input", lambda given: given["self"].is_floating_point()),
    "bincount": Alert("bincount", "_bincount_cuda", lambda given: given["weights"] is not None),
    "median": Alert("torch.median", "median CUDA with indices output", lambda given: "dim" in given),
    "grid_sampler_2d_backward": Alert("grid_sample", "grid_sampler_2d_backward_cuda"),
    "grid_sampler_3d_backward": Alert("grid_sample", "grid_sampler_3d_backward_cuda"),
    "scatter_reduce": Alert("scatter_reduce", "scatter_reduce_cuda_prod_", lambda given: given["reduce"] == "prod"),
}


def alerts() -> dict[str, Alert]:
    """By operator. Which kernels have no deterministic form changes from release to release."""
    listing = (torch.use_deterministic_algorithms.__doc__ or "").partition("operations will throw a")[2]
    return {name: alert for name, alert in _ALERTS.items() if alert.listed_as in listing}


def _index_waits(given: dict[str, Any]) -> bool:
    """A mask on the device has to be counted, and numbers on the CPU to be copied."""
    indices = [index for index in given["indices"] if index is not None]
    return any(_is_mask(index) != index.is_cpu and index.dim() > 0 for index in indices)


def _index_put_waits(given: dict[str, Any]) -> bool:
    values = given["values"]
    is_masked_fill = values.is_cpu and values.numel() == 1 and not given["accumulate"]
    return not is_masked_fill and _index_waits(given)


def _is_mask(index: Any) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


#: From `test_sync_warning` in test/test_torch.py. Any other operator waits if its output depends on values.
WAITS: dict[str, _Test] = {
    "index": _index_waits,
    "_index_put_impl_": _index_put_waits,
    "repeat_interleave": lambda given: given["output_size"] is None,
}

#: The arguments that kernels check with CUDA_KERNEL_ASSERT, and a value that passes. In aten/src/ATen/native/cuda:
#: IndexKernel.cu, Indexing.cu, ScatterGatherKernel.cu, Loss.cu, NLLLoss2d.cu, EmbeddingBag.cu and TensorCompare.cu.
ASSERTED: dict[str, tuple[tuple[str, ...], int]] = {
    **dict.fromkeys(("index", "_index_put_impl_", "_embedding_bag", "_embedding_bag_forward_only"), (("indices",), 0)),
    **dict.fromkeys(
        (
            *("index_select", "index_add", "index_copy", "index_fill", "take", "put"),
            *("gather", "scatter", "scatter_add", "scatter_reduce"),
        ),
        (("index",), 0),
    ),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), (("target",), 0)),
    "binary_cross_entropy": (("self", "target"), 0),
    **dict.fromkeys(("multinomial", "_assert_async"), (("self",), 1)),
}


def _refuse_uneven_pooling(given: dict[str, Any]) -> None:
    """aten/src/ATen/native/mps/operations/AdaptivePooling.mm."""
    sizes = list(zip(given["self"].shape[-2:], given["output_size"], strict=False))
    if any(min(pair) and max(pair) % min(pair) for pair in sizes):
        raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")


MPS_REFUSALS: dict[str, Callable[[dict[str, Any]], None]] = {"_adaptive_avg_pool2d": _refuse_uneven_pooling}
