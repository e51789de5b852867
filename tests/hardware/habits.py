"""Things that model code and test suites do on one CUDA card.

Each public function returns a small JSON value that is the same on every NVIDIA card of Ampere or later, or raises.
Run each in a process of its own: many change global state, and some end their CUDA context.
"""

import contextlib
import copy
import io
import os
import pickle
import tempfile
import threading

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_HALF, _BF16, _FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
_COMMON = (torch.bool, torch.uint8, torch.int32, torch.int64, _HALF, _BF16, torch.float32, torch.complex64)
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_NAN, _INF = float("nan"), float("inf")
_MIB = 2**20
_sdpa = F.scaled_dot_product_attention


def _ones(*shape, dtype=torch.float32, grad=False):
    return torch.ones(shape, device="cuda", dtype=dtype, requires_grad=grad)


def _of(values, dtype=None):
    return torch.tensor(values, device="cuda", dtype=dtype)


def _noise(*shape, dtype=torch.float32, grad=False, seed=0):
    """The same numbers everywhere, since the host draws them."""
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return drawn.to(dtype).cuda().requires_grad_(grad)


def _definite(size=4, dtype=torch.float32):
    return (torch.eye(size) * size + 1).to(dtype).cuda()


def _last(*shape, dtype=torch.float32):
    return _noise(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def _seen(result):
    if isinstance(result, torch.Tensor):
        return [str(result.dtype), str(result.device), list(result.shape), list(result.stride())]
    return [_seen(part) for part in result] if isinstance(result, (tuple, list)) else _kind(result)


def _kind(value):
    return type(value).__name__


def _dtypes(*tensors):
    return [str(tensor.dtype) for tensor in tensors]


def _outcome(call, *args):
    """The call's result, or the name of its exception. A tensor is given by its dtype."""
    try:
        result = call(*args)
    except Exception as error:
        return f"raises {_kind(error)}"
    return str(result.dtype) if isinstance(result, torch.Tensor) else result


def _by_dtype(call, dtypes=_COMMON, shape=(4, 4)):
    return {str(dtype): _outcome(call, torch.ones(shape).to(dtype).cuda()) for dtype in dtypes}


def _backward(result, leaf):
    result.sum().backward()
    return _seen(leaf.grad)


def _trained(device="cuda", dtype=torch.float32):
    layer = nn.Linear(4, 4, device=device, dtype=dtype)
    layer(torch.ones(2, 4, device=device, dtype=dtype)).sum().backward()
    return layer


def _stepped(optimiser):
    optimiser.step()
    return {name: _seen(value) for name, value in next(iter(optimiser.state.values())).items()}


def _scaled(dtype=torch.float32, factor=1.0, **options):
    layer, scaler = nn.Linear(4, 4, device="cuda", dtype=dtype), torch.amp.GradScaler("cuda", init_scale=8.0)
    scaler.scale(layer(_ones(2, 4, dtype=dtype)).sum() * factor).backward()
    return scaler, torch.optim.AdamW(layer.parameters(), **options)


def _strict(**options):
    torch.use_deterministic_algorithms(True, **options)


def _syncs(call, *args):
    """Raises if the call makes the host wait for the card."""
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    call(*args)
    return "no sync"


def _stages(call):
    """How the call ends once the card has finished it, and whether the card still works afterwards."""
    first = _outcome(lambda: [call(), torch.cuda.synchronize()][1])
    return {"call and wait": first, "next call": _outcome(lambda: _ones(2).sum().item())}


def _captured(call):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def _qkv(dtype=_HALF, width=64, heads=4, grad=False):
    return [_noise(2, heads, 16, width, dtype=dtype, grad=grad, seed=seed) for seed in range(3)]


def _attend(backend, *args, **options):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return _sdpa(*args, **options)


def _reloaded(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, **options)


def _draw(seed, call):
    torch.manual_seed(seed)
    return call().cpu()


def _inexact(call, *inputs, by=1e-4):
    exact = call(*(tensor.cpu().double() for tensor in inputs))
    return bool((call(*inputs).cpu().double() - exact).abs().max() > by * exact.abs().mean())


def _loader(dataset, **options):
    return next(iter(torch.utils.data.DataLoader(dataset, batch_size=2, **options)))


def _profiled(call):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
        torch.cuda.synchronize()
    return profile


@contextlib.contextmanager
def _group(backend="nccl", **options):
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(os.path.join(folder, "store"), 1)
        dist.init_process_group(backend, store=store, rank=0, world_size=1, **options)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _reduced(tensor, op="SUM"):
    dist.all_reduce(tensor, op=getattr(dist.ReduceOp, op))
    torch.cuda.synchronize()
    return tensor


class _PartlyUsed(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, inputs):
        return self.used(inputs)


class _MovesToTheCard(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.ones(2).cuda()


# Mixed devices


def add_cpu_scalar_tensor_on_either_side():
    return _seen([_ones(2) + torch.tensor(1.0), torch.tensor(1.0) + _ones(2)])


def add_cpu_tensor_of_one_element():
    return _seen(_ones(2) + torch.ones(1))


def add_cuda_scalar_tensor_to_cpu_vector():
    return _seen(torch.ones(2) + _ones())


def add_in_place_to_cpu_scalar_tensor():
    total = torch.tensor(0.0)
    total += _ones(2).sum()
    return _seen(total)


def gradient_of_cpu_scalar_parameter():
    scale = torch.tensor(2.0, requires_grad=True)
    return _backward(_ones(2) * scale, scale)


def binary_operators_with_cpu_scalar_tensor():
    names = "pow maximum fmin atan2 remainder fmod floor_divide hypot xlogy copysign logaddexp eq logical_and isclose"
    return {name: _outcome(getattr(torch, name), _ones(2), torch.tensor(2.0)) for name in names.split()}


def binary_operators_with_cpu_scalar_tensor_first():
    names = "pow maximum fmin atan2 remainder fmod floor_divide hypot xlogy copysign logaddexp eq logical_and isclose"
    return {name: _outcome(getattr(torch, name), torch.tensor(2.0), _ones(2)) for name in names.split()}


def addcmul_with_cpu_scalar_tensor_in_each_place():
    x, s = _ones(2), torch.tensor(2.0)
    return [_outcome(torch.addcmul, *inputs) for inputs in ((s, x, x), (x, s, x), (x, x, s))]


def addcdiv_by_cpu_scalar_tensor():
    return _seen(torch.addcdiv(_ones(2), _ones(2), torch.tensor(2.0)))


def copy_from_cpu_scalar_tensor():
    return _ones(2).copy_(torch.tensor(3.0)).tolist()


def fill_cpu_tensor_with_cuda_scalar_tensor():
    return torch.zeros(2).fill_(_ones()).tolist()


def index_with_cpu_indices_and_mask():
    return _seen([_ones(3)[torch.tensor([0, 1])], _ones(2)[torch.tensor([True, False])], _ones(3)[np.array([0])]])


def index_cpu_tensor_with_cuda_indices():
    return _seen(torch.ones(3)[_of([0, 1])])


def index_cpu_tensor_with_cuda_scalar_tensor():
    return _seen(torch.ones(3, 2)[_of(1)])


def assign_cpu_values_by_slice():
    x = _ones(3)
    x[:2] = torch.zeros(2)
    return x.tolist()


def assign_cpu_values_by_indices():
    x = _ones(3)
    x[_of([0, 1])] = torch.zeros(2)
    return x.tolist()


def assign_cpu_scalar_tensor_by_mask():
    x = _ones(2)
    x[_of([True, False])] = torch.tensor(5.0)
    return x.tolist()


def assign_cuda_scalar_tensor_by_cpu_mask_to_cpu_tensor():
    x = torch.ones(2)
    x[torch.tensor([True, False])] = _of(5.0)
    return x.tolist()


def index_select_with_cpu_index():
    return _seen(_ones(3).index_select(0, torch.tensor([0])))


def gather_with_cpu_index():
    return _seen(_ones(3).gather(0, torch.tensor([0])))


def masked_fill_with_cpu_mask():
    return [_outcome(_ones(2).masked_fill, torch.tensor(mask), 0.0) for mask in ([True, False], True)]


def masked_fill_with_value_from_other_device():
    on_card = _outcome(_ones(2).masked_fill, _of([True, False]), torch.tensor(0.0))
    return [on_card, _outcome(torch.ones(2).masked_fill, torch.tensor([True, False]), _of(0.0))]


def cat_with_empty_cpu_tensor():
    return _seen(torch.cat([torch.tensor([]), _ones(2, 2)]))


def stack_cpu_and_cuda_scalar_tensors():
    return _seen(torch.stack([_ones(), torch.tensor(1.0)]))


def where_with_cpu_scalar_branches():
    return _seen(torch.where(_of([True, False]), torch.tensor(1.0), torch.tensor(0.0)))


def where_with_cpu_condition():
    return [_outcome(torch.where, torch.tensor(mask), _ones(2), _ones(2)) for mask in ([True, False], True)]


def lerp_with_cpu_scalar_weight():
    return _seen(torch.lerp(_ones(2), _ones(2), torch.tensor(0.5)))


def clamp_with_cpu_scalar_bounds():
    x, s = _ones(2), torch.tensor(0.5)
    return [_outcome(torch.clamp, x, *bounds) for bounds in ((s, None), (None, s), (s, s))]


def searchsorted_in_cpu_boundaries():
    return _seen(torch.searchsorted(torch.arange(3.0), _ones(2)))


def isin_cpu_elements():
    return [_outcome(torch.isin, _of([1, 2]), torch.tensor(elements)) for elements in (1, [1], list(range(100)))]


def embedding_with_cpu_ids():
    return _seen(nn.Embedding(4, 2).cuda()(torch.tensor([0, 1])))


def cross_entropy_with_cpu_class_weights():
    return _seen(F.cross_entropy(_ones(2, 3), _of([0, 1]), weight=torch.ones(3)))


def bce_with_cpu_pos_weight():
    weights = torch.tensor(2.0), torch.tensor([2.0])
    return [
        _outcome(lambda w: F.binary_cross_entropy_with_logits(_ones(2), _ones(2), pos_weight=w), w) for w in weights
    ]


def mse_loss_against_cpu_scalar_tensor():
    return _seen(F.mse_loss(_ones(), torch.tensor(1.0)))


def convolution_of_cpu_input():
    return _seen(nn.Conv2d(1, 1, 1).cuda()(torch.ones(1, 1, 2, 2)))


def linear_with_cpu_bias():
    return _seen(F.linear(_ones(2, 2), _ones(2, 2), torch.ones(2)))


def out_argument_on_cpu():
    return _seen(torch.add(_ones(2), 1, out=torch.empty(0)))


def equal_across_devices():
    return [_outcome(torch.equal, _ones(*shape), torch.ones(shape)) for shape in ((2,), ())]


def repeat_interleave_with_cpu_repeats():
    return [_outcome(_ones(2).repeat_interleave, torch.tensor(repeats)) for repeats in (2, [1, 2])]


def normal_with_cpu_scalar_deviation():
    return _seen(torch.normal(_ones(2), torch.tensor(1.0)))


def factories_given_cuda_scalar_tensors():
    n = _of(3)
    return _seen([torch.arange(n), torch.zeros(n), torch.full((2,), n), torch.linspace(0, n, 2), torch.tensor([n, n])])


def pack_sequence_with_cuda_lengths():
    return _seen(nn.utils.rnn.pack_padded_sequence(_ones(3, 2, 4), _of([3, 2])).data)


def tensor_split_at_cuda_indices():
    return _seen(_ones(4).tensor_split(_of([1, 2])))


def assign_cpu_gradient():
    x = _ones(2, grad=True)
    x.grad = torch.ones(2)
    return _seen(x.grad)


def backward_from_cpu_gradient():
    return [_outcome((_ones(*shape, grad=True) * 2).backward, torch.ones(shape)) for shape in ((2,), ())]


def foreach_over_pairs_on_different_devices():
    return _seen(torch._foreach_add([_ones(2), torch.ones(2)], [_ones(2), torch.ones(2)]))


def foreach_with_cpu_scalar_tensor():
    names = "_foreach_add", "_foreach_mul", "_foreach_div"
    return [_outcome(lambda name: getattr(torch, name)([_ones(2)], torch.tensor(2.0))[0], name) for name in names]


def clip_gradients_on_two_devices():
    return _seen(nn.utils.clip_grad_norm_([*_trained().parameters(), *_trained("cpu").parameters()], 1.0))


# Optimisers


def adam_state_by_default():
    return _stepped(torch.optim.Adam(_trained().parameters()))


def fused_adam_state_in_bfloat16():
    return _stepped(torch.optim.AdamW(_trained(dtype=_BF16).parameters(), fused=True))


def capturable_adam_with_cuda_learning_rate():
    return _stepped(torch.optim.Adam(_trained().parameters(), lr=_of(0.1), capturable=True))


def foreach_adam_with_cuda_learning_rate():
    return _stepped(torch.optim.Adam(_trained().parameters(), lr=_of(0.1), foreach=True))


def fused_adam_with_cpu_learning_rate():
    return _stepped(torch.optim.Adam(_trained().parameters(), lr=torch.tensor(0.1), fused=True))


def fused_adam_with_gradient_in_another_layout():
    weight = nn.Parameter(_ones(4, 4))
    weight.grad = _ones(4, 4).t()
    return _stepped(torch.optim.Adam([weight], fused=True))


def fused_sgd_with_momentum():
    return _stepped(torch.optim.SGD(_trained().parameters(), momentum=0.9, fused=True))


def step_after_moving_the_model():
    layer = _trained("cpu")
    optimiser = torch.optim.Adam(layer.parameters())
    optimiser.step()
    layer.cuda()
    return _stepped(optimiser)


def load_fused_optimiser_state_from_cpu():
    optimiser = torch.optim.Adam(_trained().parameters(), fused=True)
    optimiser.step()
    optimiser.load_state_dict(_reloaded(optimiser.state_dict(), map_location="cpu"))
    return _stepped(optimiser)


# Dtypes


def matmul_by_dtype():
    return _by_dtype(lambda x: x @ x)


def dot_by_dtype():
    return _by_dtype(lambda x: x @ x, shape=(4,))


def integer_einsum_with_and_without_contraction():
    x = _ones(2, 2, dtype=torch.int64)
    return [_outcome(torch.einsum, formula, x, x) for formula in ("ij,jk->ik", "ij,ij->ij", "ij,kl->ijkl", "ij,ij->")]


def integer_matmul_of_empty_matrices():
    return _seen(_ones(2, 0, dtype=torch.int64) @ _ones(0, 2, dtype=torch.int64))


def matmul_of_half_and_float():
    return _seen(_ones(2, 2, dtype=_HALF) @ _ones(2, 2))


def matmul_with_out_dtype():
    return _seen(torch.mm(_ones(8, 8, dtype=_BF16), _ones(8, 8, dtype=_BF16), out_dtype=torch.float32))


def convolution_by_dtype():
    return _by_dtype(lambda x: F.conv2d(x, x), shape=(1, 1, 2, 2))


def pooling_by_dtype():
    pools = F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d
    return [_by_dtype(lambda x: pool(x, 2), shape=(1, 1, 4, 4)) for pool in pools]


def avg_pool3d_by_dtype():
    return _by_dtype(lambda x: F.avg_pool3d(x, 2), shape=(1, 1, 2, 2, 2))


def nearest_resize_by_dtype():
    return _by_dtype(lambda x: F.interpolate(x, size=8), shape=(1, 3, 4, 4))


def bilinear_resize_by_dtype():
    return _by_dtype(lambda x: F.interpolate(x, size=8, mode="bilinear"), shape=(1, 3, 4, 4))


def antialiased_resize_by_dtype():
    return _by_dtype(lambda x: F.interpolate(x, size=2, mode="bicubic", antialias=True), shape=(1, 3, 4, 4))


def grid_sample_by_dtype():
    return _by_dtype(lambda x: F.grid_sample(x, x, align_corners=False), shape=(1, 2, 2, 2))


def linear_algebra_in_half():
    names = "inv cholesky det svdvals eigvalsh pinv matrix_exp matrix_norm"
    return {name: _outcome(getattr(torch.linalg, name), _definite(dtype=_HALF)) for name in names.split()}


def orthogonal_init_in_bfloat16():
    return _seen(nn.init.orthogonal_(_ones(4, 4, dtype=_BF16)))


def cdist_by_dtype():
    return _by_dtype(lambda x: torch.cdist(x, x))


def half_fft_of_power_of_two():
    return _seen(torch.fft.rfft(_ones(16, dtype=_HALF)))


def half_fft_of_other_size():
    return _seen(torch.fft.rfft(_ones(12, dtype=_HALF)))


def bfloat16_fft():
    return _seen(torch.fft.rfft(_ones(16, dtype=_BF16)))


def complex_half_operators():
    x = torch.view_as_complex(_ones(2, 2, 2, dtype=_HALF))
    return [_outcome(call, x) for call in (torch.sum, torch.abs, torch.exp, lambda x: x * x, lambda x: x @ x)]


def wide_unsigned_arithmetic():
    return [_by_dtype(call, _UNSIGNED) for call in (lambda x: x + x, lambda x: x * x, lambda x: x >> 1, torch.sum)]


def wide_unsigned_comparison_and_indexing():
    calls = lambda x: x == x, lambda x: x < x, lambda x: x[[0]], lambda x: torch.cat([x, x]), lambda x: x.sort()[0]
    return [_by_dtype(call, _UNSIGNED) for call in calls]


def float8_arithmetic():
    x = _ones(16, 16).to(_FP8)
    return [_outcome(call, x) for call in (lambda x: x + x, lambda x: x * x, torch.sum, torch.abs, torch.isnan)]


def float8_data_movement():
    x = _ones(4, 4).to(_FP8)
    calls = lambda: torch.cat([x, x]), lambda: x[[0]], lambda: x.index_select(0, _of([0])), lambda: x.flip(0), x.zero_
    return [_outcome(call) for call in calls]


def scaled_mm_with_row_major_weight():
    x = _ones(16, 16).to(_FP8)
    return _outcome(lambda: torch._scaled_mm(x, x, _ones(), _ones(), out_dtype=_BF16))


def scaled_mm_works_from_capability_8_9():
    x = _ones(16, 16).to(_FP8)
    worked = _outcome(lambda: torch._scaled_mm(x, x.t(), _ones(), _ones(), out_dtype=_BF16)) == str(_BF16)
    return worked == (torch.cuda.get_device_capability() >= (8, 9))


def int_mm_of_aligned_sizes():
    return _seen(torch._int_mm(_ones(32, 32, dtype=torch.int8), _ones(32, 32, dtype=torch.int8).t()))


def int_mm_of_few_rows():
    return _seen(torch._int_mm(_ones(4, 32, dtype=torch.int8), _ones(32, 32, dtype=torch.int8).t()))


def bool_operators():
    calls = torch.argmax, torch.abs, torch.unique, lambda x: x.sort()[0], lambda x: x.topk(1)[0], lambda x: x.cumsum(0)
    return [_outcome(call, _of([True, False])) for call in calls]


def histc_by_dtype():
    return _by_dtype(lambda x: torch.histc(x, 4, 0, 3))


def histogram_on_the_card():
    return _seen(torch.histogram(_ones(4), 2))


def scatter_reduce_by_dtype():
    return [_by_dtype(lambda x: x.scatter_reduce(0, _of([0]), x, how), shape=(2,)) for how in ("sum", "prod", "amax")]


def softmax_from_half_to_float():
    return _seen(
        [F.softmax(_ones(2, dtype=_HALF), 0, dtype=torch.float32), _ones(2, dtype=_HALF).sum(dtype=torch.float)]
    )


def layer_norm_of_half_with_float_weights():
    return [_outcome(nn.LayerNorm(4).cuda(), _ones(2, 4, dtype=dtype)) for dtype in (_HALF, _BF16)]


def group_norm_of_bfloat16_with_float_weights():
    return _seen(nn.GroupNorm(2, 4).cuda()(_ones(2, 4, 2, dtype=_BF16)))


def batch_norm_of_mixed_dtypes():
    pairs = (torch.float32, _HALF), (torch.float32, _BF16), (_HALF, torch.float32), (_HALF, _HALF)
    return [_outcome(nn.BatchNorm1d(4).to("cuda", own), _noise(2, 4, dtype=given)) for own, given in pairs]


def layer_norm_statistics_in_half():
    return _dtypes(*torch.native_layer_norm(_ones(2, 4, dtype=_HALF), [4], None, None, 1e-5))


def rms_norm_of_bfloat16_with_float_weights():
    return _seen(nn.RMSNorm(4).cuda()(_ones(2, 4, dtype=_BF16)))


def cross_entropy_by_label_dtype():
    return _by_dtype(lambda labels: F.cross_entropy(_ones(2, 3), labels), _COMMON[:4], shape=(2,))


def masked_fill_half_with_large_number():
    return _seen(_ones(2, dtype=_HALF).masked_fill(_of([True, False]), -1e9))


# Autocast


def autocast_of_products():
    with torch.autocast("cuda"):
        x = _ones(2, 2)
        return _dtypes(
            x @ x, F.linear(x, x), torch.einsum("ij,jk", x, x), F.conv1d(x[None], x[None]), x.double() @ x.double()
        )


def autocast_of_half_inputs():
    names = "exp log rsqrt sqrt sum mean prod norm tanh sigmoid reciprocal square var"
    with torch.autocast("cuda"):
        return {name: _outcome(getattr(torch, name), _ones(2, dtype=_HALF)) for name in names.split()}


def autocast_of_norms_and_softmax():
    x = _ones(2, 4, dtype=_BF16)
    with torch.autocast("cuda", dtype=_BF16):
        return _dtypes(F.layer_norm(x, [4]), F.group_norm(x, 2), F.rms_norm(x, [4]), x.softmax(0), x.cumsum(0))


def autocast_of_resizing():
    x = _ones(1, 2, 2, 2, dtype=_HALF)
    with torch.autocast("cuda"):
        return _dtypes(
            F.interpolate(x, 4), F.interpolate(x, 4, mode="bilinear"), F.grid_sample(x, x.float(), align_corners=True)
        )


def autocast_of_binary_cross_entropy():
    with torch.autocast("cuda"):
        return _seen(F.binary_cross_entropy(_ones(2), _ones(2)))


def autocast_of_recurrent_layers():
    with torch.autocast("cuda"):
        return [str(kind(4, 4).cuda()(_ones(3, 2, 4))[0].dtype) for kind in (nn.LSTM, nn.GRU, nn.RNN)]


def bfloat16_autocast_of_lstm():
    with torch.autocast("cuda", dtype=_BF16):
        output, (hidden, cell) = nn.LSTM(4, 4).cuda()(_ones(3, 2, 4))
    return _dtypes(output, hidden, cell)


def autocast_of_recurrent_cells():
    with torch.autocast("cuda"):
        return _dtypes(*nn.LSTMCell(4, 4).cuda()(_ones(2, 4)), nn.GRUCell(4, 4).cuda()(_ones(2, 4)))


def autocast_of_attention_with_mixed_inputs():
    query, key, value = _qkv(torch.float32)
    with torch.autocast("cuda", dtype=_BF16):
        return str(_sdpa(query, key, value.bfloat16(), attn_mask=_ones(16, 16)).dtype)


def autocast_of_inverse_after_product():
    with torch.autocast("cuda"):
        return _seen(torch.linalg.inv(_definite() @ _definite()))


def autocast_of_assignment_by_indices():
    x = _ones(2, 2)
    with torch.autocast("cuda"):
        x[_of([0, 1])] = x @ x
    return _seen(x)


def autocast_leaves_the_other_device_alone():
    with torch.autocast("cpu"):
        on_card = _ones(2, 2) @ _ones(2, 2)
    with torch.autocast("cuda"):
        return _dtypes(on_card, torch.ones(2, 2) @ torch.ones(2, 2))


def autocast_by_its_old_name():
    with torch.cuda.amp.autocast():
        return [torch.is_autocast_enabled(), str(torch.get_autocast_dtype("cuda"))]


def autocast_to_float32():
    with torch.autocast("cuda", dtype=torch.float32):
        return [torch.is_autocast_enabled(), *_dtypes(_ones(2, 2, dtype=_HALF) @ _ones(2, 2))]


def scaler_skips_infinite_gradients():
    scaler, optimiser = _scaled(factor=_INF)
    scaler.step(optimiser)
    scaler.update()
    return [int(scaler.get_scale()), len(optimiser.state)]


def scaler_skips_infinite_gradients_with_fused_adam():
    scaler, optimiser = _scaled(factor=_INF, fused=True)
    scaler.step(optimiser)
    scaler.update()
    return [int(scaler.get_scale()), [int(state["step"]) for state in optimiser.state.values()]]


def scaler_with_half_gradients():
    scaler, optimiser = _scaled(_HALF)
    return scaler.step(optimiser)


def scaler_with_bfloat16_gradients():
    scaler, optimiser = _scaled(_BF16)
    return scaler.step(optimiser)


def scaler_with_cpu_loss():
    return _seen(torch.amp.GradScaler("cuda").scale(torch.tensor(1.0)))


# Determinism


def deterministic_matmul_without_workspace_setting():
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    _strict()
    return _seen(_ones(4, 4) @ _ones(4, 4))


def deterministic_cumsum():
    _strict()
    return _by_dtype(lambda x: x.cumsum(0))


def deterministic_histc():
    _strict()
    return _seen(torch.histc(_ones(4)))


def deterministic_histc_with_warn_only():
    _strict(warn_only=True)
    return _seen(torch.histc(_ones(4)))


def deterministic_bincount():
    _strict()
    return [_outcome(torch.bincount, _of([0, 1]), weights) for weights in (None, _ones(2))]


def deterministic_median_and_kthvalue():
    _strict()
    x = _noise(5)
    return [_outcome(call) for call in (x.median, lambda: x.median(0)[0], lambda: x.kthvalue(2)[0])]


def deterministic_cross_entropy_of_images():
    _strict()
    return _seen(F.cross_entropy(_ones(1, 3, 2, 2), _ones(1, 2, 2, dtype=torch.int64)))


def deterministic_cross_entropy_of_rows():
    _strict()
    return _backward(F.cross_entropy(x := _ones(2, 3, grad=True), _of([0, 1])), x)


def deterministic_scatter_reduce():
    _strict()
    ways = "sum", "prod", "mean", "amax"
    return {how: _outcome(_ones(2).scatter_reduce, 0, _of([0, 0]), _ones(2), how) for how in ways}


def deterministic_put():
    _strict()
    return [_outcome(_ones(2).put_, _of([0]), _ones(1), accumulate) for accumulate in (False, True)]


def deterministic_backward_of_adaptive_average_pool():
    _strict()
    x = _ones(1, 1, 4, 4, grad=True)
    return [_outcome(_backward, F.adaptive_avg_pool2d(x, size), x) for size in (1, 2)]


def deterministic_backward_of_other_pools():
    _strict()
    x, pools = _ones(1, 2, 4, 4, grad=True), (F.max_pool2d, F.adaptive_max_pool2d, F.avg_pool3d, F.max_pool3d)
    return [_outcome(_backward, pool(x, 2), x) for pool in pools]


def deterministic_backward_of_resizing():
    _strict()
    x = _ones(1, 1, 4, 4, grad=True)
    return {mode: _outcome(_backward, F.interpolate(x, 8, mode=mode), x) for mode in ("nearest", "bilinear", "bicubic")}


def deterministic_backward_of_padding():
    _strict()
    x = _ones(1, 1, 4, 4, grad=True)
    return {mode: _outcome(_backward, F.pad(x, [1] * 4, mode), x) for mode in ("reflect", "replicate", "circular")}


def deterministic_backward_of_grid_sample():
    _strict()
    return _backward(F.grid_sample(x := _ones(1, 1, 2, 2, grad=True), _ones(1, 2, 2, 2), align_corners=True), x)


def deterministic_backward_of_ctc_loss():
    _strict()
    return _backward(F.ctc_loss(x := _noise(4, 1, 3, grad=True), _of([[1, 2]]), [4], [2]), x)


def deterministic_backward_of_indexing():
    _strict()
    x, ids = _ones(3, 2, grad=True), _of([0, 0])
    return [_backward(y, x) for y in (x[ids], x.index_select(0, ids), F.embedding(ids, x), x.gather(0, ids[None]))]


def deterministic_backward_of_attention_with_warn_only():
    _strict(warn_only=True)
    inputs = _qkv(torch.float32, grad=True)
    return _backward(_sdpa(*inputs), inputs[0])


def deterministic_empty_is_filled():
    _strict()
    return torch.empty(4, device="cuda").isnan().all().item()


# Synchronisation


def sync_debug_mode_round_trip():
    torch.cuda.set_sync_debug_mode("warn")
    return [torch.cuda.get_sync_debug_mode(), int(_ones().item())]


def sync_by_item():
    return _syncs(_ones().item)


def sync_by_truth_value():
    return _syncs(bool, _ones())


def sync_by_printing():
    return _syncs(repr, _ones(2))


def sync_by_nonzero():
    return _syncs(_ones(2).nonzero)


def sync_by_boolean_mask():
    return _syncs(lambda x: x[x > 0], _ones(2))


def sync_by_assigning_number_through_mask():
    return _syncs(lambda x: x.__setitem__(x > 0, 0.0), _ones(2))


def sync_by_assigning_number_to_element():
    return _syncs(_ones(2).__setitem__, 0, 3.0)


def sync_by_indexing_with_list():
    return _syncs(lambda x: x[[0, 1]], _ones(2))


def sync_by_tensor_from_list():
    return _syncs(_of, [1, 2])


def sync_by_copy_to_host():
    return _syncs(_ones(2).cpu)


def sync_by_non_blocking_copies():
    return _syncs(lambda x: x.to("cuda", non_blocking=True).to("cpu", non_blocking=True), torch.ones(2))


def sync_by_explicit_waits():
    waits = torch.cuda.synchronize, torch.cuda.current_stream().synchronize, torch.cuda.Event().synchronize
    torch.cuda.set_sync_debug_mode("error")
    return [_outcome(wait) for wait in waits]


def sync_by_operators_with_data_dependent_sizes():
    x = _of([1, 2])
    calls = x.unique, x.bincount, lambda: x.repeat_interleave(x), lambda: x.repeat_interleave(x, output_size=3)
    torch.cuda.set_sync_debug_mode("error")
    return [_outcome(call) for call in calls]


def sync_by_one_hot():
    return [_outcome(_syncs, F.one_hot, x, classes) for x in [_of([0, 1])] for classes in (2, -1)]


def sync_by_inverse():
    x = _definite()
    return [_outcome(_syncs, call, x) for call in (torch.linalg.inv_ex, torch.linalg.inv)]


def sync_by_training_step():
    layer, x, labels = nn.Linear(4, 4).cuda(), _ones(2, 4), _of([0, 1])
    optimiser = torch.optim.AdamW(layer.parameters())
    return _syncs(lambda: [F.cross_entropy(layer(x), labels).backward(), optimiser.step()])


# Assertions in kernels


def embedding_out_of_range():
    return _stages(lambda: F.embedding(_of([5]), _ones(3, 2)))


def embedding_out_of_range_raised():
    return F.embedding(_of([5]), _ones(3, 2)).tolist()


def embedding_out_of_range_with_blocking_launches():
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    return _outcome(F.embedding, _of([5]), _ones(3, 2))


def index_out_of_range():
    return _stages(lambda: _ones(3)[_of([3])])


def index_out_of_range_from_list():
    return _stages(lambda: _ones(3)[[3]])


def index_select_with_negative_index():
    return _stages(lambda: _ones(3).index_select(0, _of([-1])))


def gather_out_of_range():
    return _stages(lambda: _ones(3).gather(0, _of([3])))


def cross_entropy_label_out_of_range():
    return _stages(lambda: F.cross_entropy(_ones(2, 3), _of([0, 3])))


def one_hot_out_of_range():
    return _stages(lambda: F.one_hot(_of([3]), 3))


def multinomial_of_nan():
    return _stages(lambda: torch.multinomial(_of([_NAN, 1.0]), 1))


def binary_cross_entropy_outside_unit_interval():
    return _stages(lambda: F.binary_cross_entropy(_of([2.0]), _ones(1)))


def bernoulli_above_one():
    return _stages(lambda: torch.bernoulli(_of([2.0])))


def assert_async_of_false():
    return _stages(lambda: torch._assert_async(_of(False)))


def cholesky_of_indefinite_matrix():
    return _stages(lambda: torch.linalg.cholesky(-_definite()))


# Graphs


def graph_replays_with_new_input():
    x = _ones(2)
    graph, y = _captured(lambda: x * 2)
    x.fill_(3)
    graph.replay()
    return y.int().tolist()


def graph_capture_does_not_run_the_work():
    count = _of([0])
    graph, _ = _captured(lambda: count.add_(1))
    before = count.item()
    graph.replay()
    return [before, count.item()]


def graph_with_item_inside():
    return _kind(_captured(_ones().item)[1])


def graph_with_copy_from_host_inside():
    return _seen(_captured(torch.ones(2).cuda)[1])


def graph_knows_it_is_capturing():
    return [torch.cuda.is_current_stream_capturing(), _captured(torch.cuda.is_current_stream_capturing)[1]]


def graph_with_optimiser_that_is_not_capturable():
    return _kind(_captured(torch.optim.Adam(_trained().parameters()).step)[0])


def graph_draws_anew_on_each_replay():
    graph, drawn = _captured(lambda: torch.rand(8, device="cuda"))
    graph.replay()
    first = drawn.clone()
    graph.replay()
    return torch.equal(first, drawn)


def graphed_callable():
    layer = torch.cuda.make_graphed_callables(nn.Linear(4, 4).cuda(), (_ones(2, 4),))
    return _backward(layer(_ones(2, 4)), layer.weight)


# Streams and events


def default_stream_properties():
    stream = torch.cuda.current_stream()
    return [
        _kind(stream),
        stream == torch.cuda.default_stream(),
        stream.cuda_stream,
        stream.priority,
        str(stream.device),
    ]


def side_stream_is_current_inside_its_block():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        inside = torch.cuda.current_stream() == stream
    return [inside, torch.cuda.current_stream() == stream, stream.cuda_stream != 0, isinstance(stream, torch.Stream)]


def stream_of_high_priority():
    return [torch.cuda.Stream(priority=-1).priority, _kind(torch.cuda.Stream.priority_range())]


def stream_is_local_to_its_thread():
    seen, default = [], torch.cuda.default_stream()
    torch.cuda.set_stream(torch.cuda.Stream())
    thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_stream() == default))
    thread.start()
    thread.join()
    return seen


def external_stream_from_handle():
    stream = torch.cuda.Stream()
    return torch.cuda.ExternalStream(stream.cuda_stream).cuda_stream == stream.cuda_stream


def record_stream_on_each_device():
    return [_outcome(x.record_stream, torch.cuda.Stream()) for x in (_ones(2), torch.ones(2))]


def elapsed_time_of_events():
    start, end = (torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)) for _ in range(2))
    end.synchronize()
    return [_kind(start.elapsed_time(end)), start.elapsed_time(end) >= 0, end.query(), str(end.device)]


def elapsed_time_without_timing():
    start, end = (torch.cuda.current_stream().record_event() for _ in range(2))
    end.synchronize()
    return _kind(start.elapsed_time(end))


def elapsed_time_of_unrecorded_events():
    return _kind(torch.cuda.Event(enable_timing=True).elapsed_time(torch.cuda.Event(enable_timing=True)))


def elapsed_time_before_the_work_is_done():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    torch.cuda._sleep(500_000_000)
    end.record()
    return _kind(start.elapsed_time(end))


def generic_stream_and_event():
    stream, event = torch.Stream(device="cuda"), torch.Event(device="cuda")
    event.record(stream)
    event.synchronize()
    return [event.query(), str(stream.device)]


def deepcopy_of_stream_and_event():
    return [_outcome(lambda x: _kind(copy.deepcopy(x)), x) for x in (torch.cuda.Stream(), torch.cuda.Event())]


# Pinned memory


def pinning_survives_views_but_not_copies():
    x = torch.ones(4).pin_memory()
    return [y.is_pinned() for y in (x, x[1:], x.clone(), x + 1, torch.empty_like(x), copy.deepcopy(x))]


def pin_cuda_tensor():
    return _seen(_ones(2).pin_memory())


def pinned_factory_on_the_card():
    return _seen(torch.zeros(2, device="cuda", pin_memory=True))


def pinned_factories():
    made = torch.empty(2, pin_memory=True), torch.tensor([1], pin_memory=True), torch.empty(0, pin_memory=True)
    return [x.is_pinned() for x in made]


def non_blocking_copy_to_host_is_pinned():
    x = _ones(2).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    return [x.is_pinned(), x.tolist(), _ones(2).cpu().is_pinned()]


def non_blocking_copy_into_pageable_memory_is_done_on_return():
    return torch.zeros(2).copy_(_ones(2), non_blocking=True).tolist()


def non_blocking_copy_read_after_item():
    x = _ones(2).to("cpu", non_blocking=True)
    _ones().item()
    return x.tolist()


def register_host_memory():
    x = torch.ones(1024)
    code = torch.cuda.cudart().cudaHostRegister(x.data_ptr(), x.nbytes, 0)
    return [int(code), x.is_pinned(), int(torch.cuda.cudart().cudaHostUnregister(x.data_ptr()))]


# Memory


def allocated_bytes_are_rounded():
    return [(_ones(size, dtype=torch.uint8), torch.cuda.memory_allocated())[1] for size in (0, 1, 512, 513, 5000)]


def reserved_bytes_for_small_tensor():
    return (_ones(1), torch.cuda.memory_reserved())[1]


def reserved_bytes_for_medium_tensor():
    return (_ones(_MIB), torch.cuda.memory_reserved())[1]


def allocated_bytes_for_large_odd_tensor():
    return (_ones(11 * _MIB + 512, dtype=torch.uint8), torch.cuda.memory_allocated(), torch.cuda.memory_reserved())[1:]


def freed_memory_stays_reserved_until_empty_cache():
    _ones(_MIB)
    before = [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]
    torch.cuda.empty_cache()
    return [*before, torch.cuda.memory_reserved()]


def peak_memory_and_its_reset():
    _ones(1024)
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return [peak, torch.cuda.max_memory_allocated()]


def matmul_leaves_a_workspace_allocated():
    _ones(8, 8) @ _ones(8, 8)
    return torch.cuda.memory_allocated() > 0


def memory_statistics_before_first_use():
    return [len(torch.cuda.memory_stats()), torch.cuda.memory_allocated(), torch.cuda.is_initialized()]


def memory_statistics_by_key():
    keys = "allocation.all.current", "active_bytes.all.peak", "requested_bytes.all.current", "segment.all.current"
    stats = (_ones(3), torch.cuda.memory_stats())[1]
    return [stats.get(key) for key in (*keys, "inactive_split_bytes.all.current", "num_ooms", "num_alloc_retries")]


def memory_summary_and_snapshot():
    return (_ones(3), "Allocated memory" in torch.cuda.memory_summary(), len(torch.cuda.memory_snapshot()))[1:]


def memory_history():
    torch.cuda.memory._record_memory_history(max_entries=10)
    _ones(3)
    return "segments" in torch.cuda.memory._snapshot()


def free_memory_is_below_total():
    free, total = torch.cuda.mem_get_info()
    return [0 < free < total, total == torch.cuda.get_device_properties(0).total_memory]


def freed_block_is_reused_and_aligned():
    first = _ones(100).data_ptr()
    return [first == _ones(100).data_ptr(), first % 512]


def out_of_memory_and_recovery():
    failure = _outcome(lambda: torch.empty(2 * 2**40, dtype=torch.uint8, device="cuda"))
    return [failure, torch.cuda.memory_stats().get("num_ooms"), int(_ones(2).sum())]


def out_of_memory_message():
    try:
        torch.empty(2 * 2**40, dtype=torch.uint8, device="cuda")
    except RuntimeError as error:
        return str(error).split(" GPU ")[0]


def allocation_above_the_process_fraction():
    torch.cuda.set_per_process_memory_fraction(32 * _MIB / torch.cuda.get_device_properties(0).total_memory)
    return [_outcome(_ones, size) for size in (_MIB, 16 * _MIB)]


def storage_resized_to_nothing_frees_memory():
    x = _ones(1024)
    x.untyped_storage().resize_(0)
    return torch.cuda.memory_allocated()


# Attention


def flash_attention_output():
    return _seen(_attend("FLASH_ATTENTION", *_qkv()))


def flash_attention_in_float32():
    return _seen(_attend("FLASH_ATTENTION", *_qkv(torch.float32)))


def flash_attention_with_mask():
    return _seen(_attend("FLASH_ATTENTION", *_qkv(), attn_mask=_ones(16, 16, dtype=torch.bool)))


def flash_attention_with_dropout():
    return _seen(_attend("FLASH_ATTENTION", *_qkv(), dropout_p=0.5))


def flash_attention_by_head_size():
    return [_outcome(_attend, "FLASH_ATTENTION", *_qkv(width=width)) for width in (4, 20, 256, 512)]


def flash_attention_causal_with_shorter_query():
    query, key, value = _qkv()
    return _seen(_attend("FLASH_ATTENTION", query[:, :, :4], key, value, is_causal=True))


def flash_attention_without_batch_dimension():
    return _seen(_attend("FLASH_ATTENTION", *(x[0] for x in _qkv())))


def efficient_attention_output():
    return _seen(_attend("EFFICIENT_ATTENTION", *_qkv(torch.float32)))


def efficient_attention_in_float64():
    return _seen(_attend("EFFICIENT_ATTENTION", *_qkv(torch.float64)))


def efficient_attention_with_odd_head_size():
    return _seen(_attend("EFFICIENT_ATTENTION", *_qkv(width=6)))


def cudnn_attention_by_dtype():
    return [_outcome(_attend, "CUDNN_ATTENTION", *_qkv(dtype)) for dtype in (_BF16, torch.float32)]


def math_attention_output():
    return _seen(_attend("MATH", *_qkv()))


def grouped_query_attention_by_backend():
    inputs, backends = [_qkv()[0], *_qkv(heads=2)[1:]], ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH")
    return [_outcome(lambda backend: _attend(backend, *inputs, enable_gqa=True), backend) for backend in backends]


def view_of_float32_attention_output():
    return _seen(_sdpa(*_qkv(torch.float32)).view(8, 16, 64))


def view_of_transposed_float32_attention_output():
    return _seen(_sdpa(*_qkv(torch.float32)).transpose(1, 2).view(2, 16, 256))


def attention_output_for_transposed_inputs():
    return [_seen(_sdpa(*[_noise(2, 16, 4, 64, dtype=dtype).transpose(1, 2)] * 3)) for dtype in (_BF16, torch.float32)]


def attention_with_float32_mask_on_half():
    return str(_attend("EFFICIENT_ATTENTION", *_qkv(), attn_mask=_ones(16, 16)).dtype)


def attention_with_cpu_mask():
    return _seen(_sdpa(*_qkv(torch.float32), attn_mask=torch.ones(16, 16, dtype=torch.bool)))


def attention_with_mask_and_is_causal():
    return _seen(_sdpa(*_qkv(torch.float32), attn_mask=_ones(16, 16, dtype=torch.bool), is_causal=True))


def attention_with_everything_masked():
    output = _sdpa(*_qkv(torch.float32), attn_mask=~_ones(16, 16, dtype=torch.bool))
    return [output.isnan().any().item(), (output == 0).all().item()]


def attention_backward_node():
    return _sdpa(*_qkv(torch.float32, grad=True)).grad_fn.name()


def second_derivative_of_attention_with_dropout():
    inputs = _qkv(torch.float32, grad=True)
    (first,) = torch.autograd.grad(_sdpa(*inputs, dropout_p=0.1).sum(), inputs[0], create_graph=True)
    return _backward(first, inputs[0])


def attention_backends_that_can_be_used():
    parameters = torch.backends.cuda.SDPAParams(*_qkv(), None, 0.0, False, False)
    return [
        torch.backends.cuda.can_use_flash_attention(parameters),
        torch.backends.cuda.can_use_efficient_attention(parameters),
    ]


def transformer_encoder_fast_path_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 1).cuda().eval()
    with torch.no_grad():
        output = encoder(_noise(2, 3, 16), src_key_padding_mask=_of([[False, False, False], [False, False, True]]))
    return [_seen(output), (output[1, 2] == 0).all().item()]


def multihead_attention_fast_path():
    layer, x = nn.MultiheadAttention(16, 2, batch_first=True).cuda().eval(), _noise(2, 3, 16)
    with torch.no_grad():
        return _seen(layer(x, x, x))


# cuDNN


def cudnn_queries():
    cudnn = torch.backends.cudnn
    return [cudnn.is_available(), _kind(cudnn.version()), cudnn.enabled, cudnn.is_acceptable(_ones(1))]


def cudnn_flags_block():
    with torch.backends.cudnn.flags(enabled=False, benchmark=True, deterministic=True):
        return [torch.backends.cudnn.benchmark, _seen(F.conv2d(_last(2, 4, 4, 4), _ones(4, 4, 3, 3)))]


def lstm_backward_in_eval_mode():
    return _backward(nn.LSTM(4, 4).cuda().eval()(x := _ones(3, 2, 4, grad=True))[0], x)


def lstm_backward_in_eval_mode_without_cudnn():
    torch.backends.cudnn.enabled = False
    return _backward(nn.LSTM(4, 4).cuda().eval()(x := _ones(3, 2, 4, grad=True))[0], x)


def gru_second_derivative():
    x = _ones(3, 2, 4, grad=True)
    (first,) = torch.autograd.grad(nn.GRU(4, 4).cuda()(x)[0].sum(), x, create_graph=True)
    return _backward(first, x)


def lstm_weights_share_one_storage():
    layer = nn.LSTM(4, 4).cuda()
    layer.flatten_parameters()
    return len({weight.untyped_storage().data_ptr() for weight in layer.parameters()})


def lstm_after_deepcopy():
    return _seen(copy.deepcopy(nn.LSTM(4, 4).cuda())(_ones(3, 2, 4))[0])


def lstm_batch_first_output():
    return _seen(nn.LSTM(4, 4, batch_first=True, bidirectional=True).cuda()(_ones(2, 3, 4)))


def gru_with_non_contiguous_hidden_state():
    return _seen(nn.GRU(4, 4, 2).cuda()(_ones(3, 2, 4), _ones(2, 2, 4).transpose(0, 1)))


def gru_with_cpu_hidden_state():
    return _seen(nn.GRU(4, 4).cuda()(_ones(3, 2, 4), torch.ones(1, 2, 4)))


def lstm_on_packed_sequence():
    packed = nn.utils.rnn.pack_padded_sequence(_ones(3, 2, 4), [2, 3], enforce_sorted=False)
    return _seen(nn.LSTM(4, 4).cuda()(packed)[0])


def lstm_output_changed_in_place():
    return _backward(nn.LSTM(4, 4).cuda()(x := _ones(3, 2, 4, grad=True))[0].mul_(2), x)


def convolution_of_channels_last_by_dtype():
    dtypes = torch.float32, _HALF, torch.float64
    return [_seen(F.conv2d(_last(2, 4, 5, 5, dtype=dtype), _ones(8, 4, 3, 3, dtype=dtype))) for dtype in dtypes]


def depthwise_convolution_of_channels_last():
    return _seen(F.conv2d(_last(2, 4, 5, 5), _ones(4, 1, 3, 3), groups=4))


def conv1d_of_transposed_input():
    return _seen(F.conv1d(_ones(2, 8, 4).transpose(1, 2), _ones(4, 4, 3)))


def conv3d_of_channels_last():
    return _seen(F.conv3d(_ones(2, 4, 3, 3, 3).to(memory_format=torch.channels_last_3d), _ones(4, 4, 2, 2, 2)))


def convolution_with_half_input_and_float_weights():
    return _seen(nn.Conv2d(1, 1, 1, bias=False).cuda()(_ones(1, 1, 2, 2, dtype=_HALF)))


def batch_norm_of_channels_last():
    return _seen(nn.BatchNorm2d(4).cuda()(_last(2, 4, 3, 3)))


def batch_norm_of_transposed_input():
    return _seen(nn.BatchNorm1d(4).cuda()(_noise(2, 8, 4).transpose(1, 2)))


def backward_nodes_of_fused_layers():
    x = _noise(2, 4, 3, 3, grad=True)
    return [y.grad_fn.name() for y in (nn.BatchNorm2d(4).cuda()(x), F.dropout(x), F.rms_norm(x, [3]))]


def ctc_loss_with_cpu_int32_targets():
    lengths = [torch.tensor([size], dtype=torch.int32) for size in (4, 2)]
    return _seen(F.ctc_loss(_noise(4, 1, 3).log_softmax(2), torch.tensor([1, 2], dtype=torch.int32), *lengths))


def ctc_loss_with_cpu_int64_targets():
    return _seen(F.ctc_loss(_noise(4, 1, 3).log_softmax(2), torch.tensor([[1, 2]]), [4], [2]))


# Strides of results


def strides_of_svd():
    return _seen(torch.linalg.svd(_noise(5, 3), full_matrices=False))


def strides_of_qr_and_eigh():
    return _seen([torch.linalg.qr(_noise(5, 3)), torch.linalg.eigh(_definite())])


def strides_of_inverse_cholesky_and_solve():
    x = _definite()
    return _seen([torch.linalg.inv(x), torch.linalg.cholesky(x), torch.linalg.solve(x, _ones(4, 2))])


def strides_of_fft():
    x = _noise(2, 4, 6, 8)
    return _seen(
        [torch.fft.fft(x, dim=1), torch.fft.rfft2(x), torch.fft.fftn(x), torch.fft.irfft2(x), torch.fft.rfftn(x)]
    )


def strides_of_stft():
    return _seen(torch.stft(_noise(2, 64), 16, window=_ones(16), return_complex=True))


def strides_of_sort_topk_and_cumsum():
    x = _noise(3, 4).t()
    return _seen([x.sort(0), x.sort(1), x.topk(2), x.cumsum(0)])


def strides_of_nonzero():
    return _seen(_ones(2, 3).nonzero())


def view_of_nonzero():
    return _seen(_ones(2, 3).nonzero().view(-1))


def strides_of_group_and_instance_norm():
    return _seen([F.group_norm(_last(2, 4, 3, 3), 2), F.instance_norm(_last(2, 4, 3, 3))])


def strides_of_padding_channels_last():
    return _seen([F.pad(_last(2, 4, 3, 3), [1] * 4, mode) for mode in ("constant", "reflect", "replicate")])


def strides_of_shuffles_channels_last():
    x = _last(2, 4, 4, 4)
    return _seen([F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2), x.roll(1, 2)])


def strides_of_resizing_channels_last():
    return _seen(
        [F.interpolate(_last(2, 3, 4, 4), 8, mode=mode) for mode in ("nearest", "bilinear", "bicubic", "area")]
    )


def strides_of_pooling_channels_last():
    return _seen([pool(_last(2, 4, 4, 4), 2) for pool in (F.max_pool2d, F.avg_pool2d, F.adaptive_max_pool2d)])


def strides_of_activations_of_transposed_input():
    x = _noise(3, 4).t()
    return _seen([F.dropout(x), F.logsigmoid(x), F.gelu(x), x.softmax(0), F.layer_norm(x, [3]), F.rms_norm(x, [3])])


def lstsq_with_cpu_driver():
    return _seen(torch.linalg.lstsq(_noise(5, 3), _ones(5, 1), driver="gelsd"))


def lstsq_by_default():
    return _seen(torch.linalg.lstsq(_noise(5, 3), _ones(5, 1)))


def svd_with_cuda_driver():
    return _seen(torch.linalg.svdvals(_noise(5, 3), driver="gesvd"))


def lu_without_pivoting():
    return _seen(torch.linalg.lu_factor(_definite(), pivot=False))


# Limits of kernels


def resize_huge_batch():
    return {
        mode: _outcome(lambda m: F.interpolate(_ones(70000, 1, 2, 2), 4, mode=m), mode)
        for mode in ("nearest", "bilinear")
    }


def softmax_and_bmm_of_huge_batch():
    x = _ones(70000, 2, 2)
    return _seen([x.softmax(1), x @ x])


def efficient_attention_of_huge_batch():
    return _stages(lambda: _attend("EFFICIENT_ATTENTION", *[_ones(70000, 1, 2, 8)] * 3))


def flash_attention_of_huge_batch():
    return _stages(lambda: _attend("FLASH_ATTENTION", *[_ones(70000, 1, 2, 8, dtype=_HALF)] * 3))


def reflection_pad_of_huge_batch():
    return _stages(lambda: F.pad(_ones(70000, 1, 4), [1, 1], "reflect"))


def batch_norm_of_huge_batch_in_eval_mode():
    return _seen(nn.BatchNorm1d(2).cuda().eval()(_ones(70000, 2, 2)))


def antialiased_resize_by_huge_factor():
    return _seen(F.interpolate(_ones(1, 1, 2048, 2048), 2, mode="bicubic", antialias=True))


def multinomial_of_too_many_categories():
    return _seen(torch.multinomial(_ones(2**24 + 1), 1))


# Random numbers


def seeded_draws_equal_the_cpus():
    calls = torch.rand, torch.randn, torch.randperm
    return [torch.equal(_draw(0, lambda: f(32)), _draw(0, lambda: f(32, device="cuda"))) for f in calls]


def seeded_layer_equals_the_cpus():
    return torch.equal(*(_draw(0, lambda: nn.Linear(4, 4, device=device).weight) for device in ("cpu", "cuda")))


def seeded_dropout_repeats():
    return torch.equal(*(_draw(0, lambda: F.dropout(_ones(64))) for _ in range(2)))


def two_draws_equal_one_longer_draw():
    halves = _draw(0, lambda: torch.cat([torch.rand(16, device="cuda") for _ in range(2)]))
    return torch.equal(halves, _draw(0, lambda: torch.rand(32, device="cuda")))


def half_draws_equal_rounded_float_draws():
    return torch.equal(
        *(_draw(0, lambda: torch.randn(32, device="cuda", dtype=d).half()) for d in (_HALF, torch.float32))
    )


def draw_on_the_card_leaves_the_cpu_state():
    before = torch.get_rng_state()
    torch.rand(4, device="cuda")
    return torch.equal(before, torch.get_rng_state())


def size_of_random_state():
    return _seen([torch.cuda.get_rng_state(), torch.Generator("cuda").get_state()])


def generator_properties():
    generator = torch.Generator("cuda").manual_seed(7)
    return [str(generator.device), generator.initial_seed(), _kind(generator), len(torch.cuda.default_generators)]


def generator_offset_after_draw():
    generator = torch.Generator("cuda").manual_seed(7)
    torch.rand(4, device="cuda", generator=generator)
    return generator.get_offset()


def generator_after_pickling():
    generators = [generator := torch.Generator("cuda").manual_seed(7), pickle.loads(pickle.dumps(generator))]
    return torch.equal(*(torch.rand(4, device="cuda", generator=each) for each in generators))


def cpu_generator_for_draw_on_the_card():
    return _seen(torch.randn(2, device="cuda", generator=torch.Generator()))


def cuda_generator_for_draw_on_cpu():
    return _seen(torch.randperm(4, generator=torch.Generator("cuda")))


def set_cuda_state_from_cpu_state():
    torch.cuda.init()
    return torch.cuda.set_rng_state(torch.get_rng_state())


def set_cpu_state_from_cuda_state():
    return torch.set_rng_state(torch.cuda.get_rng_state())


def set_random_state_that_was_loaded_onto_the_card():
    return torch.cuda.set_rng_state(_reloaded(torch.cuda.get_rng_state(), map_location="cuda"))


def fork_rng_restores_the_state():
    with torch.random.fork_rng():
        inside = torch.rand(4, device="cuda")
    return torch.equal(inside, torch.rand(4, device="cuda"))


def checkpoint_replays_dropout():
    from torch.utils.checkpoint import checkpoint

    y = checkpoint(F.dropout, x := _ones(64, grad=True), use_reentrant=True)
    y.sum().backward()
    return torch.equal(y, x.grad)


# Serialisation and exchange


def load_with_map_location():
    places = None, "cpu", "cuda", {"cuda:0": "cpu"}, "meta"
    return [str(_reloaded(_ones(2), map_location=place).device) for place in places]


def load_onto_missing_card():
    return _seen(_reloaded(_ones(2), map_location="cuda:1"))


def load_legacy_format():
    buffer = io.BytesIO()
    torch.save(_ones(2), buffer, _use_new_zipfile_serialization=False)
    return _seen(torch.load(io.BytesIO(buffer.getvalue())))


def load_keeps_shared_storage():
    whole, part = _reloaded([x := _ones(4), x[2:]])
    return part.data_ptr() - whole.data_ptr()


def pickle_and_deepcopy():
    x = _ones(2, 3).t()
    return _seen([pickle.loads(pickle.dumps(x)), copy.deepcopy(x)])


def load_cpu_state_into_module():
    layers = [nn.Linear(2, 2).cuda() for _ in range(2)]
    for layer, assign in zip(layers, (False, True), strict=False):
        layer.load_state_dict(nn.Linear(2, 2).state_dict(), assign=assign)
    return [str(layer.weight.device) for layer in layers]


def safetensors_onto_the_card():
    from safetensors.torch import load_file, save_file

    with tempfile.TemporaryDirectory() as folder:
        save_file({"x": _ones(2, dtype=_BF16)}, path := os.path.join(folder, "x.safetensors"))
        return _seen([load_file(path, device=device)["x"] for device in ("cuda", 0, "cpu")])


def safetensors_of_lstm_weights():
    from safetensors.torch import save_model

    with tempfile.TemporaryDirectory() as folder:
        return save_model(nn.LSTM(4, 4).cuda(), os.path.join(folder, "lstm.safetensors"))


def share_memory_on_the_card():
    return [_ones(2).is_shared(), _seen(_ones(2).share_memory_())]


def dlpack_round_trip():
    x = _ones(2)
    return [[int(part) for part in x.__dlpack_device__()], torch.from_dlpack(x).data_ptr() == x.data_ptr()]


def dlpack_into_numpy():
    return np.from_dlpack(_ones(2)).tolist()


def cuda_array_interface():
    return {key: value for key, value in _ones(2, 3).t().__cuda_array_interface__.items() if key != "data"}


def tensor_from_cuda_array_interface():
    x = _ones(2)
    holder = type("Holder", (), {"__cuda_array_interface__": x.__cuda_array_interface__})()
    return _seen(torch.as_tensor(holder, device="cuda"))


def numpy_of_cuda_tensor():
    return _ones(2).numpy().tolist()


def numpy_functions_on_cuda_tensors():
    calls = lambda: np.mean([_ones(), _ones()]), lambda: np.ones(2) * _ones(2), lambda: _ones(2) * np.ones(2)
    return [_outcome(lambda call: _kind(call()), call) for call in (*calls, lambda: np.float32(2) * _ones(2))]


def numpy_by_force_is_a_copy():
    x = _ones(2)
    x.numpy(force=True)[0] = 5
    return x.tolist()


def printed_tensor():
    return [repr(_of([1, 2])), repr(_ones(1, dtype=_HALF, grad=True)), f"{_ones():.1f}"]


def storage_of_cuda_tensor():
    storage = _of([1, 2], torch.uint8).untyped_storage()
    return [str(storage.device), storage.nbytes(), storage.tolist(), str(storage.cpu().cuda().device)]


def apply_python_function():
    return _ones(2).apply_(abs).tolist()


# Legacy API


def legacy_constructor_from_list():
    return _seen(torch.cuda.FloatTensor([1, 2]))


def legacy_constructor_from_sizes():
    return _seen(torch.cuda.LongTensor(2, 3))


def legacy_type_name():
    return [_ones(1, dtype=dtype).type() for dtype in (torch.float32, _BF16, torch.bool)]


def legacy_cast_by_name():
    return _seen(torch.ones(2).type("torch.cuda.FloatTensor"))


def legacy_cast_to_own_type():
    return _seen(_ones(2, dtype=torch.int64).type(_ones(1).type()))


def legacy_cast_to_cpu_type():
    return _seen(_ones(2).type(torch.LongTensor))


def legacy_isinstance():
    return [isinstance(_ones(1), kind) for kind in (torch.cuda.FloatTensor, torch.FloatTensor, torch.cuda.HalfTensor)]


def legacy_default_tensor_type():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    return _seen([torch.ones(2), torch.Tensor(2), torch.tensor([1])])


def legacy_new_methods():
    x = _ones(2, dtype=_HALF)
    return _seen([x.new(3), x.new([1, 2]), x.new_tensor([1]), x.new_zeros(1), torch.ones(1).type_as(x)])


def legacy_cpu_constructor_given_cuda_tensor():
    return [_outcome(lambda kind: str(kind(_ones(2)).device), kind) for kind in (torch.Tensor, torch.FloatTensor)]


def legacy_assignment_to_data():
    weight = nn.Parameter(torch.ones(2))
    weight.data = weight.data.cuda()
    return _seen(weight)


# Default device


def default_device_for_factories():
    torch.set_default_device("cuda")
    array = np.ones(1)
    made = torch.ones(1), torch.tensor([1]), torch.Tensor([1]), torch.from_numpy(array), torch.as_tensor(array)
    return [str(torch.get_default_device()), *(str(x.device) for x in made)]


def default_device_with_shuffled_loader():
    torch.set_default_device("cuda")
    return _seen(_loader(range(4), shuffle=True))


def default_device_with_random_split():
    torch.set_default_device("cuda")
    return [len(part) for part in torch.utils.data.random_split(range(4), [2, 2])]


def device_block_for_modules():
    with torch.device("cuda"):
        return _seen(list(nn.BatchNorm1d(2).state_dict().values()))


def meta_module_materialised_on_the_card():
    return _seen(nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight)


def device_given_as_number():
    return [
        str(torch.device(0)),
        str(torch.ones(1).to(0).device),
        _ones(1).get_device(),
        _ones(1).device == torch.device("cuda"),
    ]


def tensor_on_missing_card():
    return _seen(torch.ones(1, device="cuda:1"))


# Sparse, nested and quantized tensors


def sparse_coo_product():
    return _seen(torch.sparse.mm(_definite().to_sparse(), _ones(4, 2)))


def sparse_csr_product():
    return _seen(_definite().to_sparse_csr() @ _ones(4, 2))


def sparse_embedding_gradient():
    table = nn.Embedding(4, 2, sparse=True).cuda()
    table(_of([0, 1])).sum().backward()
    return _stepped(torch.optim.SparseAdam(table.parameters()))


def strided_nested_tensor():
    return _seen(torch.nested.nested_tensor([_ones(2), _ones(3)]).to_padded_tensor(0))


def jagged_nested_tensor():
    return _seen((torch.nested.nested_tensor([_ones(2, 4), _ones(3, 4)], layout=torch.jagged) * 2).values())


def quantize_per_tensor():
    return torch.quantize_per_tensor(_ones(2), 0.5, 0, torch.qint8).int_repr().tolist()


def fake_quantize():
    return _seen(torch.fake_quantize_per_tensor_affine(_ones(2), 0.5, 0, -128, 127))


# Compilation and transforms


def compile_with_eager_backend():
    return _seen(torch.compile(lambda x: x.sin() + 1, backend="eager", fullgraph=True)(_ones(2)))


def compile_with_aot_eager_and_backward():
    layers = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Dropout()).cuda()
    return _backward(torch.compile(layers, backend="aot_eager")(x := _noise(2, 2, 3, 3, grad=True)), x)


def compile_attention_under_autocast():
    with torch.autocast("cuda"):
        attend = torch.compile(lambda *inputs: _sdpa(*inputs), backend="aot_eager")
        return str(attend(*_qkv(torch.float32, grad=True)).dtype)


def compile_with_mixed_devices():
    return _outcome(torch.compile(lambda x, y: x + y, backend="eager"), _ones(2), torch.ones(2))


def export_and_run():
    return _seen(torch.export.export(nn.Linear(4, 4).cuda(), (_ones(2, 4),)).module()(_ones(2, 4)))


def trace_save_and_load():
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.trace(nn.Linear(4, 4).cuda(), _ones(2, 4)), buffer)
    return _seen(torch.jit.load(io.BytesIO(buffer.getvalue()))(_ones(2, 4)))


def script_run_until_it_is_fused():
    unit = torch.jit.CompilationUnit("def gate(x):\n    return x * torch.sigmoid(x * 2.0) + 1.0\n")
    return [_seen(unit.gate(_ones(8))) for _ in range(4)][-1]


def vmap_of_grad():
    return _seen(torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))(_ones(3, 2)))


def func_grad_through_lstm():
    layer = nn.LSTM(4, 4).cuda()
    return _seen(torch.func.grad(lambda x: layer(x)[0].sum())(_ones(3, 2, 4)))


def gradcheck_of_convolution():
    return torch.autograd.gradcheck(F.conv2d, [_noise(1, 1, n, n, dtype=torch.float64, grad=True) for n in (3, 2)])


def backward_runs_in_another_thread():
    x, threads = _ones(2, grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * 2).sum().backward()
    return threads == [threading.get_ident()]


def saved_tensors_offloaded_to_pinned_memory():
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        y = (x := _ones(2, grad=True)).sin()
    return _backward(y, x)


def flop_counter_of_attention():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        _sdpa(*_qkv(torch.float32))
    return counter.get_total_flops()


# Profiling


def profiler_supports_cuda():
    return torch.profiler.ProfilerActivity.CUDA in torch.profiler.supported_activities()


def profiler_sees_kernels():
    return any(
        event.device_type == torch.autograd.DeviceType.CUDA for event in _profiled(lambda: _ones(8) + 1).events()
    )


def profiler_sees_device_memory():
    return any(event.device_memory_usage > 0 for event in _profiled(lambda: _ones(8) + 1).events())


def nvtx_range():
    with torch.cuda.nvtx.range("step"):
        return _kind(torch.cuda.nvtx.mark("inside"))


# Data loading


def loader_pins_batches():
    return _loader([{"x": torch.ones(2)}] * 2, pin_memory=True)["x"].is_pinned()


def loader_pins_batches_from_worker():
    return _loader(torch.ones(2, 2), pin_memory=True, num_workers=1, timeout=10).is_pinned()


def loader_pins_cuda_dataset():
    return _seen(_loader(_ones(2, 2), pin_memory=True))


def loader_worker_moves_to_the_card_after_fork():
    torch.cuda.init()
    return _outcome(lambda: _loader(_MovesToTheCard(), num_workers=1, timeout=10))


def loader_worker_reads_cuda_dataset():
    return _outcome(lambda: _loader(_ones(2, 2), num_workers=1, timeout=10))


# Queries that libraries make


def build_queries():
    return [
        _kind(torch.version.cuda),
        torch.version.hip,
        torch.backends.cuda.is_built(),
        torch.backends.mps.is_available(),
    ]


def availability_does_not_initialise():
    before = [torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.is_initialized()]
    return [*before, torch.cuda.current_device(), torch.cuda.is_initialized()]


def types_of_device_properties():
    names = "name major total_memory multi_processor_count uuid warp_size L2_cache_size gcnArchName is_integrated"
    names += " max_threads_per_multi_processor regs_per_multiprocessor shared_memory_per_block_optin pci_bus_id"
    return {name: _kind(getattr(torch.cuda.get_device_properties(0), name, None)) for name in names.split()}


def properties_of_missing_card():
    return _kind(torch.cuda.get_device_properties(1))


def set_device_by_each_spelling():
    return [_outcome(torch.cuda.set_device, device) for device in (0, "cuda:0", -1, "cuda", "cpu", 1)]


def precision_support():
    return [
        torch.cuda.is_bf16_supported(),
        torch.cuda.is_tf32_supported(),
        torch.cuda.get_device_capability() >= (8, 0),
    ]


def compiled_architectures():
    return [
        any(name.startswith("sm_") for name in torch.cuda.get_arch_list()),
        "compute" in torch.cuda.get_gencode_flags(),
    ]


def precision_defaults():
    matmul = torch.backends.cuda.matmul
    return [matmul.allow_tf32, torch.backends.cudnn.allow_tf32, matmul.allow_fp16_reduced_precision_reduction]


def attention_backend_queries():
    cuda = torch.backends.cuda
    return [cuda.is_flash_attention_available(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()]


def library_preferences():
    cuda = torch.backends.cuda
    return [
        _outcome(lambda: str(cuda.preferred_linalg_library("cusolver"))),
        _outcome(lambda: cuda.cufft_plan_cache.size),
    ]


def allocator_and_handle_queries():
    calls = torch.cuda.get_allocator_backend, torch.cuda.current_blas_handle, torch.cuda.ipc_collect
    return [_outcome(lambda call: _kind(call()), call) for call in calls]


def accelerator_queries():
    accelerator = torch.accelerator
    return [str(accelerator.current_accelerator()), accelerator.device_count(), torch.get_device_module().__name__]


def accelerator_memory_and_stream():
    accelerator = torch.accelerator
    return (
        _ones(1),
        accelerator.memory_allocated(),
        accelerator.memory_reserved(),
        _kind(accelerator.current_stream()),
    )[1:]


def nccl_queries():
    return [dist.is_nccl_available(), _kind(torch.cuda.nccl.version()), dist.get_default_backend_for_device("cuda")]


def data_parallel_on_one_card_with_cpu_input():
    return _seen(nn.DataParallel(nn.Linear(4, 4))(torch.ones(2, 4)))


# Numerics that differ in kind


def integer_division_by_zero():
    return (_of([7, -7, 0], torch.int32) // _of([0, 0, 0], torch.int32)).tolist()


def integer_remainder_by_zero():
    return _seen((_of([7]) % 0).cpu())


def cast_of_nan_and_infinity_to_integers():
    return [[str(n) for n in _of([_NAN, _INF, -_INF]).to(dtype).tolist()] for dtype in (torch.int32, torch.int64)]


def cast_of_out_of_range_floats_to_bytes():
    return [_of([-1.0, 256.0, 300.0]).to(dtype).tolist() for dtype in (torch.uint8, torch.int8)]


def matmul_is_inexact_by_default():
    return _inexact(torch.matmul, _noise(256, 256), _noise(256, 256, seed=1))


def matmul_is_inexact_with_high_precision():
    torch.set_float32_matmul_precision("high")
    return _inexact(torch.matmul, _noise(256, 256), _noise(256, 256, seed=1))


def convolution_is_inexact_by_default():
    return _inexact(F.conv2d, _noise(8, 64, 32, 32), _noise(64, 64, 3, 3, seed=1))


def convolution_is_inexact_without_tf32():
    torch.backends.cudnn.allow_tf32 = False
    return _inexact(F.conv2d, _noise(8, 64, 32, 32), _noise(64, 64, 3, 3, seed=1))


def half_sum_and_index_add_of_many_ones():
    x = _ones(4096, dtype=_HALF)
    return [int(x.sum()), int(x.new_zeros(1).index_add_(0, (x * 0).long(), x))]


def half_scatter_add_of_many_ones():
    x = _ones(4096, dtype=_HALF)
    return int(x.new_zeros(1).scatter_add_(0, (x * 0).long(), x))


def division_by_number_equals_the_cpus():
    x = torch.arange(1000.0)
    return torch.equal((x.cuda() / 255).cpu(), x / 255)


def ties_in_argmax_and_max():
    x = _ones(100)
    return [int(x.argmax()), int(x.argmin()), int(x.max(0).indices)]


def ties_in_topk():
    return _ones(10).topk(3).indices.tolist()


def ties_in_sort():
    return [_ones(size).argsort().tolist() == list(range(size)) for size in (8, 32, 100, 5000)]


def ties_in_mode():
    return int(_of([2, 2, 1, 1]).mode().values)


def unique_without_sorting():
    return _of([3, 1, 2, 1]).unique(sorted=False).tolist()


def index_put_accumulating_duplicates():
    return _of([0, 0]).index_put_((_of([0, 0, 1]),), _of([1, 2, 3]), accumulate=True).tolist()


def reductions_of_empty_tensor():
    names = "sum", "mean", "prod", "max", "argmax", "median", "all"
    return {name: _outcome(lambda name: str(getattr(_ones(0), name)().item()), name) for name in names}


def svd_of_nan():
    return torch.linalg.svdvals(_ones(3, 3) * _NAN).isnan().any().item()


def inverse_of_singular_matrix():
    return _seen(torch.linalg.inv(_ones(3, 3)))


def lstsq_of_rank_deficient_matrix_is_finite():
    return torch.linalg.lstsq(_of([[1.0, 0.0]] * 3), _ones(3, 1)).solution.isfinite().all().item()


# NCCL with one rank


def nccl_backend_name():
    with _group():
        return [
            dist.get_backend(),
            dist.get_backend_config(),
            _kind(dist.group.WORLD._get_backend(torch.device("cuda"))),
        ]


def backend_chosen_by_default():
    with _group(None):
        return [dist.get_backend_config(), _outcome(_reduced, _ones(2)), _outcome(_reduced, torch.ones(2))]


def nccl_reduce_cpu_tensor():
    with _group():
        return _seen(_reduced(torch.ones(2)))


def nccl_reduce_transposed_tensor():
    with _group():
        return _seen(_reduced(_ones(2, 3).t()))


def nccl_reduce_tensor_with_gaps():
    with _group():
        return _seen(_reduced(_ones(4)[::2]))


def nccl_reduce_by_dtype():
    with _group():
        return _by_dtype(_reduced, (*_COMMON, torch.int8, torch.int16, torch.uint32, torch.float64))


def nccl_broadcast_by_dtype():
    with _group():
        return _by_dtype(lambda x: dist.broadcast(x, 0), (torch.bool, torch.int16, torch.uint16, _FP8, torch.complex64))


def nccl_reduce_by_operator():
    with _group():
        return {op: _outcome(_reduced, _of([1, 2]), op) for op in ("AVG", "PRODUCT", "MAX", "BAND", "BOR", "BXOR")}


def nccl_average_of_bools():
    with _group():
        return _seen(_reduced(_of([True]), "AVG"))


def nccl_reduce_sparse_tensor():
    with _group():
        return str(_reduced(_ones(2).to_sparse()).layout)


def nccl_gather_into_tensor_by_shape():
    with _group():
        return [
            _outcome(dist.all_gather_into_tensor, _ones(*shape), _ones(2, 3))
            for shape in ((2, 3), (1, 2, 3), (6,), (7,))
        ]


def nccl_gather_into_another_dtype():
    with _group():
        return dist.all_gather_into_tensor(_ones(2, dtype=_HALF), _ones(2))


def nccl_gather_list_of_transposed_tensor():
    with _group():
        dist.all_gather(parts := [_ones(3, 2)], _ones(2, 3).t())
        return _seen(parts)


def nccl_reduce_scatter_and_all_to_all():
    with _group():
        return [
            _outcome(dist.reduce_scatter_tensor, _ones(2), _ones(2)),
            _outcome(dist.all_to_all, [_ones(2)], [_ones(2)]),
        ]


def nccl_object_collectives():
    with _group():
        dist.all_gather_object(gathered := [None], {"x": _ones(2)})
        dist.broadcast_object_list(sent := ["text"], 0)
        return [_seen(gathered[0]["x"]), sent]


def nccl_barrier():
    with _group():
        return dist.barrier()


def nccl_monitored_barrier():
    with _group():
        return dist.monitored_barrier()


def nccl_asynchronous_work():
    with _group(device_id=torch.device("cuda:0")):
        work = dist.all_reduce(_ones(2), async_op=True)
        return [_kind(work), work.wait(), _seen(work.get_future().wait())]


def gloo_reduce_cuda_tensor():
    with _group("gloo"):
        return _seen(_reduced(_ones(2)))


def ddp_with_unused_parameters():
    with _group():
        model = nn.parallel.DistributedDataParallel(_PartlyUsed().cuda())
        return [_backward(model(_ones(2, 4)), model.module.used.weight) for _ in range(2)]


def ddp_finding_unused_parameters_with_cpu_input():
    with _group():
        model = nn.parallel.DistributedDataParallel(_PartlyUsed().cuda(), device_ids=[0], find_unused_parameters=True)
        return [_backward(model(torch.ones(2, 4)), model.module.used.weight) for _ in range(2)]


def ddp_of_cpu_model():
    with _group():
        return _kind(nn.parallel.DistributedDataParallel(nn.Linear(4, 4)))
