"""Fused attention on a card: which kernel takes a call, and kernels with the real ones' strides and use of memory.

The rules are those of aten/src/ATen/native/transformers/cuda/sdp_utils.cpp, and the layouts those of
torch/_meta_registrations.py. `shim/attention.h` keeps the choices, by the facts that these rules read.
"""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from pytest_hwmatrix._model.inventory import is_older
from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.built_in.binding import Shim
from pytest_hwmatrix._torch.private import never_compiled

__tracebackhide__ = True
#: The numbers of `SDPBackend`.
_MATH, _FLASH, _EFFICIENT, _CUDNN = range(4)
_HALVES = (torch.float16, torch.bfloat16)
#: The most scores that are held at once.
_CHUNK = 1 << 22
_aten = torch.ops.aten


class _Request(NamedTuple):
    query: Any
    key: Any
    value: Any
    attn_mask: Any
    dropout: float
    is_causal: bool
    enable_gqa: bool

    @property
    def inputs(self) -> tuple[Any, Any, Any]:
        return self.query, self.key, self.value


def _against_all(asked: _Request, *, takes_groups: bool) -> Iterator[str]:
    query, key, value = asked.inputs
    if not query.dim() == key.dim() == value.dim() == 4:
        yield "All fused kernels requires query, key and value to be 4 dimensional"
    elif not (query.size(2) and key.size(2)):
        yield "All fused kernels do not support zero seq_len_q or seq_len_kv"
    elif not query.size(0) == key.size(0) == value.size(0):
        yield "For dense inputs, both fused kernels require query, key and value to have the same batch_size"
    elif key.size(1) != value.size(1) or (
        query.size(1) != key.size(1) and not (takes_groups and asked.enable_gqa and query.size(1) % key.size(1) == 0)
    ):
        yield "For dense input, both fused kernels require query, key and value to have the same num_heads"
    elif query.size(3) != 1 and any(each.stride(3) != 1 for each in asked.inputs):
        yield "All fused kernels require the last dimension of the input to have stride 1"


def _unless_halves_from_sm80(kernel: str, query: Any, arch: tuple[int, int]) -> Iterator[str]:
    if arch < (8, 0):
        yield f"{kernel} only supports gpu architectures in the range [sm80, sm121]"
    if query.dtype not in _HALVES:
        yield "Expected query, key and value to all be of dtype: {Half, BFloat16}"


def _against_flash(asked: _Request, arch: tuple[int, int]) -> Iterator[str]:
    query, key, value = asked.inputs
    yield from _unless_halves_from_sm80("Flash attention", query, arch)
    if asked.attn_mask is not None:
        yield "Flash Attention does not support non-null attn_mask"
    yield from _against_all(asked, takes_groups=True)
    size = query.size(-1)
    if not size == key.size(-1) == value.size(-1) or size > 256:
        yield "Flash attention requires q,k,v to have the same last dimension and to be less than or equal to 256"
    if asked.is_causal and query.size(-2) != key.size(-2):
        yield "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k"
    is_training = torch.is_grad_enabled() and any(each.requires_grad for each in asked.inputs)
    if is_training and (8, 6) <= arch <= (8, 9) and (192 < size <= 224 or (size > 224 and asked.dropout > 0)):
        yield "Flash attention currently doesn't support training with this head_dim on sm86 to sm89"


def _against_efficient(asked: _Request, arch: tuple[int, int]) -> Iterator[str]:
    query, key, value = asked.inputs
    if query.dtype not in (torch.float16, torch.float32) and (query.dtype != torch.bfloat16 or arch < (8, 0)):
        yield "Expected query, key and value to all be of dtype: {Half, Float}, or BFloat16 from sm80 on"
    # The first release that takes groups here is in doubt.
    yield from _against_all(asked, takes_groups=not is_older(str(torch.__version__), "2.14"))
    alignment = 8 if query.dtype in _HALVES and arch >= (7, 0) else 4 if arch >= (8, 0) else 1
    sizes = (query.size(-1), value.size(-1))
    if query.size(-1) != key.size(-1) or any(size % alignment or not size for size in sizes):
        yield f"Mem efficient attention requires last dimension of inputs to be divisible by {alignment}"
    if asked.attn_mask is not None and asked.attn_mask.dim() and asked.attn_mask.stride(-1) != 1:
        yield "All fused kernels require the last dimension of the mask to have stride 1"


def _against_cudnn(asked: _Request, arch: tuple[int, int]) -> Iterator[str]:
    query, key, value = asked.inputs
    yield from _unless_halves_from_sm80("cuDNN MHA", query, arch)
    yield from _against_all(asked, takes_groups=True)
    most = 256 if arch >= (9, 0) else 128  # there, it depends on cuDNN's version
    if query.size(-1) != key.size(-1) or any(each.size(-1) % 8 or each.size(-1) > most for each in (query, value)):
        yield f"head_dim should be a multiple of 8, and no more than {most}"
    if key.size(-2) == 1:
        yield "cudnn SDPA does not support key/value sequence length 1"
    if asked.attn_mask is not None and (asked.attn_mask.requires_grad or asked.attn_mask.dim() not in (2, 4)):
        yield "cuDNN takes a mask of 2 or 4 dimensions that needs no gradient"
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        yield "cuDNN SDPA is not deterministic"


_FUSED = {
    _FLASH: ("Flash attention", torch.backends.cuda.flash_sdp_enabled, _against_flash),
    _EFFICIENT: ("Memory efficient", torch.backends.cuda.mem_efficient_sdp_enabled, _against_efficient),
    _CUDNN: ("cuDNN attention", torch.backends.cuda.cudnn_sdp_enabled, _against_cudnn),
}


def _objection(kernel: int, asked: _Request) -> str | None:
    _, is_enabled, against = _FUSED[kernel]
    if not is_enabled():
        return "it has been runtime disabled"
    return next(against(asked, _arch_of(asked.query)), None)


def _arch_of(tensor: Any) -> tuple[int, int]:
    """AMD's kernels take about as much as an A100's."""
    return (8, 0) if torch.version.hip else _arch_at(tensor.device.index or 0)


@functools.cache
def _arch_at(index: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(index)  # type: ignore[no-any-return]


def _choose(*arguments: Any) -> int:
    asked, order = _Request(*arguments), torch_internals.attention_order()
    if order[:3] == [_FLASH, _EFFICIENT, _MATH] and _arch_of(asked.query)[0] in (9, 10):
        order.insert(0, _CUDNN)  # `check_prefer_cudnn_attention`
    for kernel in order:
        if kernel == _MATH and torch.backends.cuda.math_sdp_enabled():
            return kernel
        if kernel in _FUSED and _objection(kernel, asked) is None:
            return kernel
    if torch.version.hip:  # what it refuses depends on the release of AOTriton
        return _MATH
    for kernel, (name, _, _) in _FUSED.items():
        warnings.warn(f"{name} kernel not used because: {_objection(kernel, asked)}.", stacklevel=2)
    raise RuntimeError("No available kernel. Aborting execution.")


def _can_use(kernel: int) -> Callable[..., bool]:
    def can_use(given: Any, debug: bool = False) -> bool:
        return _objection(kernel, _Request(*(getattr(given, name) for name in _Request._fields))) is None

    return can_use


# The kernels. The shim calls them with CPU aliases.


class _Problem(NamedTuple):
    query: Any
    key: Any
    value: Any
    bias: Any
    dropout: float
    is_causal: bool
    scale: float | None

    @property
    def suits_the_cpu(self) -> bool:
        return not self.dropout and self.query.size(3) == self.value.size(3) and self.query.numel() > 0

    @property
    def factor(self) -> float:
        return 1 / math.sqrt(self.query.size(3)) if self.scale is None else self.scale

    def for_each_head(self, tensor: Any) -> Any:
        return tensor.float().repeat_interleave(self.query.size(1) // max(1, tensor.size(1)), 1)

    def chunks(self, seed: int) -> Iterator[tuple[slice, Any, Any]]:
        """Rows of the query, their scores, and what dropout multiplies their weights by."""
        batch, heads, length, _ = self.query.shape
        keys, generator = self.for_each_head(self.key).mT, torch.Generator().manual_seed(seed)
        step = max(1, _CHUNK // max(1, batch * heads * keys.size(3)))
        for start in range(0, length, step):
            rows = slice(start, start + step)
            scores = self.query[:, :, rows].float() @ keys * self.factor
            if self.bias is not None:
                scores += self.bias.expand(batch, heads, length, -1)[:, :, rows]
            if self.is_causal:
                scores += scores.new_full(scores.shape[2:], -math.inf).triu(start + 1)
            kept = torch.empty_like(scores).bernoulli_(1 - self.dropout, generator=generator)
            yield rows, scores, kept / ((1 - self.dropout) or 1)

    def forward(self, output: Any) -> tuple[Any, Any]:
        """Fills `output`. Returns the logarithms of the softmax's sums, and the seed of its dropout."""
        seed = _draw_seed() if self.dropout else 0
        if self.suits_the_cpu:
            result, sums = _aten._scaled_dot_product_flash_attention_for_cpu.default(
                *self[:3], 0.0, self.is_causal, attn_mask=self.bias, scale=self.scale
            )
            output.copy_(result)
        else:
            sums, values = output.new_empty(output.shape[:3], dtype=torch.float32), self.for_each_head(self.value)
            for rows, scores, kept in self.chunks(seed):
                sums[:, :, rows] = scores.logsumexp(3).nan_to_num(math.nan, math.inf, 0.0)
                output[:, :, rows] = ((scores - sums[:, :, rows, None]).exp() * kept) @ values
        return sums.contiguous(), sums.new_full((), seed, dtype=torch.int64)

    def backward(self, gradient: Any, output: Any, sums: Any, seed: Any, *, of_bias: bool = False) -> list[Any]:
        if self.suits_the_cpu and not of_bias:
            results = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
                gradient, *self[:3], output, sums, 0.0, self.is_causal, attn_mask=self.bias, scale=self.scale
            )
            return [*results, None]
        queries, keys, values = map(self.for_each_head, self[:3])
        of_query, of_key, of_value = map(torch.zeros_like, (queries, keys, values))
        of_scores = []
        for rows, scores, kept in self.chunks(int(seed)):
            weights, above = (scores - sums[:, :, rows, None]).exp(), gradient[:, :, rows].float()
            below = weights * (above @ values.mT * kept - (above * output[:, :, rows]).sum(3, keepdim=True))
            of_value += (weights * kept).mT @ above
            of_key += below.mT @ queries[:, :, rows] * self.factor
            of_query[:, :, rows] = below @ keys * self.factor
            of_scores += [below] if of_bias else []
        of_key, of_value = (each.unflatten(1, (self.key.size(1), -1)).sum(2) for each in (of_key, of_value))
        results = [of_query, of_key, of_value, torch.cat(of_scores, 2) if of_bias else None]
        return [None if each is None else each.to(gradient.dtype) for each in results]


def _draw_seed() -> int:
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset()))


def _like_query(query: Any, value: Any) -> Any:
    if query.size(3) == value.size(3):
        return torch.empty_like(query)
    order = sorted(range(3), key=lambda dimension: -query.stride(dimension))
    shape = (*query.shape[:3], value.size(3))
    return torch.empty_permuted(shape, (*order, 3), dtype=query.dtype, device=query.device)


def _like_inputs(problem: _Problem, gradients: list[Any]) -> Any:
    return tuple(torch.empty_like(given).copy_(each) for given, each in zip(problem[:3], gradients, strict=False))


def _flash_problem(query: Any, key: Any, value: Any, dropout: float, is_causal: bool, scale: Any) -> _Problem:
    """Its causal mask is aligned to the lower right, which `causal_lower_right` counts on."""
    shift = key.size(2) - query.size(2)
    if is_causal and shift:
        bias = query.new_full((query.size(2), key.size(2)), -math.inf).triu(shift + 1)
        return _Problem(query, key, value, bias, dropout, False, scale)
    return _Problem(query, key, value, None, dropout, is_causal, scale)


def _flash(
    query: Any,
    key: Any,
    value: Any,
    dropout: float = 0.0,
    is_causal: bool = False,
    debug: bool = False,
    *,
    scale: Any = None,
) -> Any:
    output = _like_query(query, value)
    sums, seed = _flash_problem(query, key, value, dropout, is_causal, scale).forward(output)
    return output, sums, None, None, query.size(2), key.size(2), seed.repeat(2), seed, query.new_empty(0)


def _flash_backward(
    gradient: Any, query: Any, key: Any, value: Any, output: Any, sums: Any, *rest: Any, scale: Any = None
) -> Any:
    *_, dropout, is_causal, _, seed = rest
    problem = _flash_problem(query, key, value, dropout, is_causal, scale)
    return _like_inputs(problem, problem.backward(gradient, output, sums, seed))


def _efficient(*arguments: Any) -> list[Any]:
    """What `attention.h` leaves to us."""
    problem = _Problem(*arguments)
    batch, heads, length, _ = problem.query.shape
    output = problem.query.new_empty(batch, length, heads, problem.value.size(3)).transpose(1, 2)
    sums, seed = problem.forward(output)
    return [output, torch.constant_pad_nd(sums, (0, -length % 32)), seed]


def _efficient_backward(
    gradient: Any, query: Any, key: Any, value: Any, bias: Any, output: Any, sums: Any, seed: Any, offset: Any,
    dropout: float, wanted: list[bool], is_causal: bool = False, *, scale: Any = None,
) -> Any:  # fmt: skip
    problem, of_bias = _Problem(query, key, value, bias, dropout, is_causal, scale), bias is not None and wanted[3]
    *gradients, bias_gradient = problem.backward(gradient, output, sums[:, :, : query.size(2)], seed, of_bias=of_bias)
    return *(each.transpose(1, 2).contiguous().transpose(1, 2) for each in gradients), bias_gradient


def _cudnn(
    query: Any, key: Any, value: Any, bias: Any, keeps_sums: bool, dropout: float = 0.0, is_causal: bool = False,
    debug: bool = False, *, scale: Any = None,
) -> Any:  # fmt: skip
    output = _like_query(query, value)
    sums, seed = _Problem(query, key, value, bias, dropout, is_causal, scale).forward(output)
    return output, sums[..., None], None, None, query.size(2), key.size(2), seed, seed, None


def _cudnn_backward(
    gradient: Any, query: Any, key: Any, value: Any, output: Any, sums: Any, *rest: Any, scale: Any = None
) -> Any:
    seed, _, bias, *_, dropout, is_causal = rest
    problem = _Problem(query, key, value, bias, dropout, is_causal, scale)
    return _like_inputs(problem, problem.backward(gradient, output, sums[..., 0], seed))


def provide(shim: Shim, aten: Any) -> None:
    """Before the shim is told which operators have a kernel for the CPU."""
    arguments = "Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout, bool is_causal"
    shim.answer(f"attention_kernel({arguments}, bool enable_gqa) -> int", _choose)
    shim.answer(f"efficient_attention({arguments}, float? scale) -> Tensor[]", _efficient)
    kernels: dict[str, Any] = {
        "flash_attention": _flash,
        "flash_attention_backward": _flash_backward,
        "efficient_attention_backward": _efficient_backward,
        "cudnn_attention": _cudnn,
        "cudnn_attention_backward": _cudnn_backward,
    }
    for name, kernel in kernels.items():
        aten.impl(f"_scaled_dot_product_{name}", never_compiled(kernel), "CPU")

    def choice(
        query: Any,
        key: Any,
        value: Any,
        mask: Any = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> int:
        return _choose(query, key, value, mask, dropout, is_causal, options.get("enable_gqa", False))

    aten.impl("_fused_sdp_choice", choice, "CUDA")
    answers = {"flash": _FLASH, "mem_efficient": _EFFICIENT, "cudnn": _CUDNN}
    torch_internals.replace(
        torch._C, {f"_can_use_{name}_attention": _can_use(kernel) for name, kernel in answers.items()}
    )
    torch_internals.replace(torch._C, {"_is_flash_attention_available": lambda: True})
