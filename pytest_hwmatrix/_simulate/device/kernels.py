"""Registers the device's kernels: one for every operator, and the few that need their own."""

import functools
import math
import warnings
from typing import Any

import torch

from pytest_hwmatrix._simulate.device.autocast import register_autocast
from pytest_hwmatrix._simulate.device.limits import SimulationLimitError, refusing
from pytest_hwmatrix._simulate.device.memory import CPU, Memory, on_host, point_at
from pytest_hwmatrix._simulate.device.operators import Call, aten_operator
from pytest_hwmatrix._torch import private

__tracebackhide__ = True
_KEY = "PrivateUse1"
_OTHER_LAYOUTS = ("Sparse", "SparseCsr", "Quantized", "NestedTensor")


def register_kernels(memory: Memory) -> list[Any]:
    """Returns the libraries, which unregister their kernels if they are collected."""
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")

    def run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return Call(memory, operator).run(args, kwargs)

    everything.fallback(run, _KEY)
    for layout in _OTHER_LAYOUTS:
        everything.fallback(refusing("sparse, nested and quantized tensors are not simulated"), layout + _KEY)
    # A generic kernel takes precedence over the fallback. It would be slower, and may need code that we lack.
    generic = private.operators_with_kernels(
        "aten", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    )
    convolutions = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)
    kernels = {operator: functools.partial(run, operator) for operator in (*generic, *convolutions)}
    kernels |= {aten_operator(name): kernel for name, kernel in _Special(memory).by_name().items()}
    for operator, kernel in kernels.items():
        aten.impl(operator, kernel, _KEY)
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "Autograd" + _KEY)
    aten.impl("_thnn_fused_gru_cell", _gru_cell, "Autograd" + _KEY)
    register_autocast(memory.name, everything, aten)
    return [everything, aten, *_register_collectives(memory)]


class _Special:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def by_name(self) -> dict[str, Any]:
        return {
            # Not `_copy_from`, where resolving a conjugate would copy again, without end.
            "copy_": self.copy,
            "_to_copy": self.to_copy,
            "resize_": self.resize,
            "set_": self.clear,
            # As on hardware, `Module.to` then keeps its parameters, which optimisers and tied weights refer to.
            "_has_compatible_shallow_copy_type": lambda *pair: all(map(_is_dense, pair)),
            "record_stream": lambda tensor, stream: None,
            # Keeps TransformerEncoder's inference path off nested tensors.
            "_nested_tensor_from_mask_left_aligned": lambda tensor, mask: False,
        }

    def copy(self, target: Any, source: Any, non_blocking: bool = False) -> Any:
        _anywhere_on_host(target).copy_(_anywhere_on_host(source))
        return target

    def to_copy(self, tensor: Any, *, device: Any = None, **options: Any) -> Any:
        device = tensor.device if device is None else device
        options |= {"non_blocking": False, "pin_memory": None}
        if device.type != self._memory.name:
            return torch.ops.aten._to_copy.default(_anywhere_on_host(tensor), device=device, **options)
        index = self._memory.index_of(device)
        return self._memory.adopt(
            torch.ops.aten._to_copy.default(_anywhere_on_host(tensor), device=CPU, **options), index
        )

    def resize(self, tensor: Any, size: list[int], *, memory_format: Any = None) -> Any:
        if tuple(size) == tensor.shape and memory_format is None:
            return tensor
        strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
        needed = (tensor.storage_offset() + math.prod(size)) * tensor.element_size()
        storage = tensor.untyped_storage()
        if needed > storage.nbytes():
            grown = torch.UntypedStorage(needed, device=CPU)
            if storage.nbytes():
                grown[: storage.nbytes()].copy_(private.borrow_on_host(storage))
            storage = self._memory.adopt_storage(grown, tensor.get_device())
        layout = torch.empty(0, device="meta").as_strided(size, strides, tensor.storage_offset())
        return point_at(tensor, storage, layout)

    def clear(self, tensor: Any) -> Any:
        empty = tensor.new_empty(0)
        return point_at(tensor, empty.untyped_storage(), empty)


def _is_dense(tensor: Any) -> bool:
    return bool(tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized))


def _anywhere_on_host(tensor: Any) -> Any:
    if tensor.layout != torch.strided:
        raise SimulationLimitError("sparse, nested and quantized tensors are not simulated")
    return tensor if tensor.is_cpu or tensor.is_meta else on_host(tensor)


def _biased(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


def _lstm_cell(from_input: Any, from_hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    """torch expects accelerators to have fused cells, and has no CPU kernel for them."""
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input: Any, from_hidden: Any, hidden: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    input_reset, input_keep, input_new = _biased(from_input, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_keep + hidden_keep).sigmoid() * (hidden - new), new


def _register_collectives(memory: Memory) -> list[Any]:
    """Collectives run over gloo, on the same CPU aliases."""
    if not torch.distributed.is_available():
        return []
    c10d = torch.library.Library("c10d", "IMPL")
    unfinished: list[Any] = []

    def collective(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = Call(memory, operator).run(args, kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if operator.overloadpacket in point_to_point:
            # Waiting here would deadlock an exchange, so the memory is kept alive for gloo instead.
            unfinished.append(args)
        elif work is not None:
            private.wait_for_work(work)
        return result

    point_to_point = (torch.ops.c10d.send, torch.ops.c10d.recv_, torch.ops.c10d.recv_any_source_)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about overriding torch's kernels, which would refuse our device
        for operator in private.operators_with_kernels("c10d", _KEY):
            c10d.impl(operator, functools.partial(collective, operator), _KEY)
    return [c10d]
