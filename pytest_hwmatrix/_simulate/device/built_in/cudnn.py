"""What programs can tell of cuDNN: its version, and that its RNNs keep nothing for a backward pass in eval mode."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._torch.private import defaults_of

__tracebackhide__ = True
#: In the forms that cuDNN 9.20 and MIOpen 3.5 give. An inventory does not record them.
_CUDNN_VERSION, _MIOPEN_VERSION = 92_000, 3_005_000
_RNNS = [f"{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]


def provide(aten: Any, *, is_amd: bool) -> None:
    settings = {"limit": 10}
    torch_internals.provide_bindings(
        {
            "_has_cudnn": True,
            "_cuda_get_cudnn_benchmark_limit": lambda: settings["limit"],
            "_cuda_set_cudnn_benchmark_limit": lambda limit: settings.update(limit=limit),
        }
    )
    version = _MIOPEN_VERSION if is_amd else _CUDNN_VERSION
    # Modules would otherwise lay their weights out for it.
    torch_internals.replace(torch.backends.cudnn.m, {"version": lambda: version, "is_acceptable": lambda tensor: False})
    torch_internals.wrap_convolution_format(_format_of_convolution)
    for name in () if is_amd else _RNNS:
        aten.impl(name, functools.partial(_run_rnn, torch_internals.aten_operator(name)), "AutogradCUDA")


def _format_of_convolution(stock: Callable[..., Any], inputs: Any, weight: Any, backend: Any) -> Any:
    """What a compiler expects has to be what the kernel gives, as by `cudnn_conv_suggest_memory_format`."""
    formats = {torch_internals.suggested_format(each) for each in (inputs, weight) if each.is_cuda and each.dim() == 4}
    return torch.channels_last if torch.channels_last in formats else stock(inputs, weight, backend)


def _run_rnn(operator: Any, *arguments: Any) -> Any:
    """`use_cudnn` in aten/src/ATen/native/RNN.cpp, and `_cudnn_rnn_backward_input` in native/cudnn/RNN.cpp."""
    results, inputs = torch_internals.run_composite(operator, *arguments), arguments[0]
    is_training = dict(zip(defaults_of(operator), arguments, strict=True))["train"]
    is_cudnns = torch.backends.cudnn.enabled and inputs.dtype in torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    if is_cudnns and inputs.numel() and not is_training:
        for result in results:
            if result.grad_fn is not None:
                result.grad_fn.register_prehook(_refuse_backward)
    return results


def _refuse_backward(gradients: Any) -> NoReturn:
    raise RuntimeError("cudnn RNN backward can only be called in training mode")
