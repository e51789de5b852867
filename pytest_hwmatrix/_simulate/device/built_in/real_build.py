"""Takes the accelerator that torch was built for out of its Python side, so that all builds start as a CPU build.

A real binding would answer for a runtime that sees none of the simulated work. What the simulation does not supply
afterwards is missing or raises, and either is a limit that names it. Like `private.py`, this is about torch's insides.
"""

import copy
import importlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.limits import GPU_BINDING, lacking

_SUBMODULES = ("_cudart", "_cudnn", "_cusparselt", "_nvtx")
_BUILD_FLAGS = re.compile(r"_has_(cuda|cudnn|cusparselt|gds|magma|mps|xpu)")
#: Every build has these, and a CPU build's say no.
_ABOUT_FUSED_ATTENTION = (
    "_is_flash_attention_available",
    "_can_use_flash_attention",
    "_can_use_mem_efficient_attention",
    "_can_use_cudnn_attention",
)


def remove_accelerators() -> None:
    _remove_bindings()
    torch_internals.provide_bindings({name: False for name in vars(torch._C) if _BUILD_FLAGS.fullmatch(name)})
    torch_internals.replace(torch._C, dict.fromkeys(_ABOUT_FUSED_ATTENTION, lambda *arguments: False))
    for library in (torch.backends.cudnn.m, torch.backends.cusparselt):
        torch_internals.replace(library, {"_init": lambda: False})
    for runtime in (torch.cuda, torch.xpu):
        torch_internals.replace(runtime, {"_is_in_bad_fork": lambda: False})
        for name in ("_exchange_device", "_maybe_exchange_device"):  # Dynamo needs a function for each
            torch_internals.replace(runtime, {name: lambda index: _exchange_no_device(index)})
    for owner in (torch._C._autograd, torch.autograd, torch.autograd.profiler):
        vars(owner)["_supported_activities"] = lambda: {torch.profiler.ProfilerActivity.CPU}
    torch.version.cuda = torch.version.hip = torch.version.xpu = None
    torch.cuda.has_magma = False
    torch.backends.mps.is_available.cache_clear()
    # TorchScript would compile its fused kernels for a card.
    torch._C._jit_override_can_fuse_on_gpu(False)
    # torch puts kernels written in Triton and CuTe over some operators, at the very end of its import.
    overrides = importlib.import_module("torch._native.registry")
    overrides.deregister_op_overrides(disable_dispatch_keys=["CUDA", "MPS", "XPU"])


def _exchange_no_device(index: int) -> int:
    if index >= 0:
        raise RuntimeError("PyTorch was compiled without support for this device")
    return -1


def real_bindings() -> Iterator[tuple[dict[str, Any], str, str]]:
    """(the members of a module of torch, the name there, its own name), wherever one can be reached."""
    for path, module in list(sys.modules.items()):
        if path.partition(".")[0] == "torch" and isinstance(module, types.ModuleType):
            members = vars(vars(module).get("m", module) if path.startswith("torch.backends.") else module)
            for name, member in list(members.items()):
                if type(member) is types.BuiltinFunctionType and GPU_BINDING.match(member.__name__):
                    if member.__module__ == "torch._C" and not member.__name__.startswith("_mps_"):
                        yield members, name, member.__name__
                elif type(member) is types.ModuleType and member.__name__.removeprefix("torch._C.") in _SUBMODULES:
                    yield members, name, member.__name__


def _remove_bindings() -> None:
    """Those of MPS stay: every build has them, and they only ask the hooks, which the shim replaces."""
    found = list(real_bindings())
    for members, name, _ in found:
        del members[name]
    for members, name, binding in found:
        if binding.startswith("torch._C."):
            sys.modules.pop(binding, None)
            if members is not vars(torch._C):
                members[name] = None
        elif members is not vars(torch._C):  # a CPU build has a placeholder for what torch imports by name
            members[name] = vars(torch._C)[binding] = lacking(f"torch._C.{binding}")


def faults(device_type: str) -> Iterator[str]:
    for operator, key, place in torch_internals.accelerator_kernels():
        if not _is_safe(place):
            yield f"{operator} still has its real {key} kernel, {place}"
    for members, name, _ in real_bindings():
        yield f"{members['__name__']}.{name} is still the real binding"
    torch.manual_seed(0)
    model, inputs = torch.nn.ModuleList([torch.nn.Conv1d(4, 4, 1), torch.nn.LayerNorm(8)]), torch.randn(2, 4, 8)
    expected = _trained(copy.deepcopy(model), inputs)
    found = _trained(model.to(device_type), inputs.to(device_type))
    for name, value in found.items():
        if value.device.type != device_type:
            yield f"a training step leaves {name} on {value.device}"
        elif not torch.allclose(value.cpu(), expected[name], atol=1e-4):
            yield f"a training step gives other values for {name} than on the CPU"


def _is_safe(place: str) -> bool:
    """Ours, or Python that calls other operators. That in `torch._native` launches real kernels."""
    is_python = ".py:" in place or "/dev/null" in place
    return "shim.cpp:" in place or (is_python and "torch/_native/" not in place)


def _trained(model: Any, inputs: Any) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.01)
    hidden = model[1](model[0](inputs))[:, None]
    loss = (torch.nn.functional.scaled_dot_product_attention(hidden, hidden, hidden)[:, 0] - inputs).square().mean()
    loss.backward()
    optimizer.step()
    return {"the loss": loss.detach(), **model.state_dict()}
