"""What only a build for an accelerator has, in terms of other calls: some kernels, and bare storages."""

import functools
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.torch_internals import CPU
from pytest_hwmatrix._simulate.limits import OTHER_LAYOUTS, lacking

__tracebackhide__ = True
_LAYOUT_KEYS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")
#: By operator: the arguments that accelerators take from the CPU, whatever their size.
HOST_ARGUMENTS = {
    **dict.fromkeys(("index", "index_put", "index_put_", "_index_put_impl_", "_index_put_impl"), ("indices",)),
    **dict.fromkeys(("_ctc_loss", "_ctc_loss_backward"), ("input_lengths", "target_lengths")),
    **dict.fromkeys(("bernoulli", "bernoulli_"), ("p",)),
}


def register(key: str) -> list[Any]:
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    for layout in _LAYOUT_KEYS if key != "MPS" else ("Sparse", "SparseCsr"):  # it has no keys for the rest
        everything.fallback(lacking(OTHER_LAYOUTS), layout + key)
    for name, kernel in KERNELS.items():
        aten.impl(name, kernel, key)
    # Above autograd, which then finds their derivatives by itself.
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, f"Autograd{key}")
    aten.impl("_thnn_fused_gru_cell", _gru_cell, f"Autograd{key}")
    return [everything, aten]


def _biased(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


def _lstm_cell(from_input: Any, from_hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input: Any, from_hidden: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    input_reset, input_keep, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_keep + hidden_keep).sigmoid() * (hidden - new), new


def _dropout(values: Any, probability: float, train: bool | None) -> Any:
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    mask = torch.empty_like(values).bernoulli_(1 - probability)
    return values * mask * (0.0 if probability == 1 else 1 / (1 - probability)), mask.bool()


def _svd(matrix: Any, full_matrices: bool = False, compute_uv: bool = True, *, driver: str | None = None) -> Any:
    """CUDA's last factor is row-major, and compiled graphs count on that."""
    factors = torch.ops.aten._linalg_svd(matrix.cpu(), full_matrices, compute_uv)
    left, values, right = (factor.to(matrix.device) for factor in factors)
    return left, values, right.contiguous() if matrix.is_cuda else right


def _into_dtype(product: Any, *arguments: Any, **options: Any) -> Any:
    *factors, dtype = arguments
    return product(*(factor.to(dtype) for factor in factors), **options)


# The steps of SyncBatchNorm. Statistics have an entry per channel, in at least float32.


def _wide(values: Any) -> Any:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _sum_by_channel(values: Any) -> Any:
    return values.sum([0, *range(2, values.dim())])


def _spread(per_channel: Any, like: Any, default: float = 1.0) -> Any:
    return default if per_channel is None else per_channel.view(1, -1, *[1] * (like.dim() - 2))


def _statistics(values: Any, eps: float) -> Any:
    variance, mean = torch.var_mean(_wide(values), [0, *range(2, values.dim())], correction=0)
    return mean, (variance + eps).rsqrt()


def _gathered_statistics(
    values: Any,
    means: Any,
    inverse_deviations: Any,
    running_mean: Any,
    running_var: Any,
    momentum: float,
    eps: float,
    counts: Any,
) -> Any:
    total = _wide(counts).sum()
    shares = _wide(counts)[:, None] / total
    mean = (shares * means).sum(0)
    variances = torch.where(shares > 0, inverse_deviations**-2 - eps, 0)
    variance = (shares * (variances + (means - mean) ** 2)).sum(0)
    for running, value in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(values: Any, weight: Any, bias: Any, mean: Any, inverse_deviation: Any, eps: float) -> Any:
    standard = (values - _spread(mean, values)) * _spread(inverse_deviation, values)
    return (standard * _spread(weight, values) + _spread(bias, values, 0.0)).to(values.dtype)


def _gradient_sums(gradient: Any, values: Any, mean: Any, inverse_deviation: Any, weight: Any, *wanted: bool) -> Any:
    plain, centred = _sum_by_channel(_wide(gradient)), _sum_by_channel(gradient * (values - _spread(mean, values)))
    dtype = plain.dtype if weight is None else weight.dtype
    return plain, centred, (centred * inverse_deviation).to(dtype), plain.to(dtype, copy=True)


def _input_gradient(
    gradient: Any, values: Any, mean: Any, inverse_deviation: Any, weight: Any, plain: Any, centred: Any, counts: Any
) -> Any:
    total, scale = counts.sum(), _spread(inverse_deviation, values)
    along = (values - _spread(mean, values)) * scale**2 * _spread(centred, values) / total
    return ((gradient - _spread(plain, values) / total - along) * scale * _spread(weight, values)).to(values.dtype)


KERNELS: dict[str, Any] = {
    "native_dropout": _dropout,
    "_linalg_svd": _svd,
    "_fused_dropout": lambda values, kept, generator=None: _dropout(values, 1 - kept, True),
    "_masked_scale": lambda values, mask, scale: values * mask * scale,
    **{
        f"{name}.dtype": functools.partial(_into_dtype, getattr(torch, name))
        for name in ("mm", "bmm", "addmm", "baddbmm")
    },
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats_with_counts": _gathered_statistics,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _gradient_sums,
    "batch_norm_backward_elemt": _input_gradient,
    **{
        f"_use_{library}_ctc_loss{overload}": lambda *arguments: False
        for library in ("cudnn", "miopen")
        for overload in ("", ".Tensor")
    },
    "record_stream": lambda tensor, stream: None,
    # Keeps TransformerEncoder's inference path off nested tensors.
    "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
}


def patch_storages(device_type: str) -> None:
    storage = torch.UntypedStorage
    stock_new, stock_empty, stock_resize = storage.__new__, storage.new, storage.resize_

    def is_ours(device: Any) -> bool:
        return isinstance(device, int) or (device is not None and torch.device(device).type == device_type)

    def create(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(kwargs.get("device")):
            return stock_new(cls, *args, **kwargs)
        return _copied_to(stock_new(cls, *args, device=CPU), torch.device(kwargs["device"]))

    def resize(self: Any, size: int) -> Any:
        if not is_ours(self.device):
            return stock_resize(self, size)
        with torch_internals.without_modes():
            resized, kept = torch.empty(size, dtype=torch.uint8, device=self.device), min(size, self.nbytes())
            if kept:
                resized[:kept] = _bytes_of(self)[:kept]
        torch_internals.swap_memory(self, resized.untyped_storage())
        return self

    def restore(host: Any, location: str) -> Any:
        name, _, index = location.partition(":")
        is_here = name == device_type and int(index or 0) < torch.accelerator.device_count()
        return _copied_to(host, torch.device(location)) if is_here else None  # torch then says what is wrong

    storage.__new__ = staticmethod(create)
    storage.new = lambda self: storage(device=self.device) if is_ours(self.device) else stock_empty(self)
    storage.resize_ = resize
    torch.serialization.register_package(1, lambda _: None, restore)


def _bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copied_to(host: Any, device: Any) -> Any:
    with torch_internals.without_modes():
        return _bytes_of(host).to(device).untyped_storage()
