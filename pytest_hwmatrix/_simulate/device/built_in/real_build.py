"""Takes the accelerator that torch was built for out of its Python side, so that all builds start as a CPU build.

A real binding would answer for a runtime that sees none of the simulated work. What the simulation does not supply
afterwards is missing or raises, and either is a limit that names it. Like `private.py`, this is about torch's insides.
"""

import importlib
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.limits import GPU_BINDING, lacking

_SUBMODULES = ("_cudart", "_cudnn", "_cusparselt", "_nvtx")
_BUILD_FLAGS = re.compile(r"_has_(cuda|cudnn|cusparselt|gds|magma|mps|xpu)")
#: Every build has these functions, and those of a CPU build return False.
_ABOUT_FUSED_ATTENTION = (
    "_is_flash_attention_available",
    "_can_use_flash_attention",
    "_can_use_mem_efficient_attention",
    "_can_use_cudnn_attention",
)


class Binding(NamedTuple):
    """A place where one of the real accelerator's compiled functions or submodules can be reached."""

    #: The namespace of a module of torch, and the name that it has there.
    members: dict[str, Any]
    name: str
    #: Its `__name__`, such as `_cuda_init` or `torch._C._cudart`.
    own_name: str


def remove_accelerators() -> None:
    """Make torch's Python side that of a CPU build."""
    _remove_bindings()
    _deny_accelerators()
    for runtime in (torch.cuda, torch.xpu):
        torch_internals.replace(
            runtime,
            {
                "_is_in_bad_fork": lambda: False,
                # Dynamo needs these to be different functions.
                "_exchange_device": lambda index: _exchange_no_device(index),
                "_maybe_exchange_device": lambda index: _exchange_no_device(index),
            },
        )
    # TorchScript would compile its fused kernels for a card.
    torch._C._jit_override_can_fuse_on_gpu(False)
    # torch puts kernels written in Triton and CuTe over some operators, at the very end of its import.
    overrides = importlib.import_module("torch._native.registry")
    overrides.deregister_op_overrides(disable_dispatch_keys=["CUDA", "MPS", "XPU"])


def _deny_accelerators() -> None:
    """Have torch answer no to every question about what it was built with."""
    torch_internals.provide_bindings({name: False for name in vars(torch._C) if _BUILD_FLAGS.fullmatch(name)})
    torch_internals.replace(torch._C, dict.fromkeys(_ABOUT_FUSED_ATTENTION, lambda *arguments: False))
    for library in (torch.backends.cudnn.m, torch.backends.cusparselt):
        torch_internals.replace(library, {"_init": lambda: False})
    for module in (torch._C._autograd, torch.autograd, torch.autograd.profiler):
        vars(module)["_supported_activities"] = lambda: {torch.profiler.ProfilerActivity.CPU}
    torch.version.cuda = None
    torch.version.hip = None
    torch.version.xpu = None
    torch.cuda.has_magma = False
    torch.backends.mps.is_available.cache_clear()


def _exchange_no_device(index: int) -> int:
    if index >= 0:
        raise RuntimeError("PyTorch was compiled without support for this device")
    return -1


def real_bindings() -> Iterator[Binding]:
    """Yield every place in the loaded modules of torch where a real binding can be reached."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] != "torch" or not isinstance(module, types.ModuleType):
            continue
        members = vars(module)
        if module_name.startswith("torch.backends.") and "m" in members:
            members = vars(members["m"])  # torch has put a wrapper with properties in that module's place
        for name, member in list(members.items()):
            if _is_real_binding(member):
                yield Binding(members, name, member.__name__)


def _is_real_binding(member: Any) -> bool:
    """Say whether this is one of the accelerator's compiled functions or submodules.

    Those of MPS don't count. Every build has them, and they only ask the hooks, which the shim replaces.
    """
    if type(member) is types.ModuleType:
        return member.__name__.removeprefix("torch._C.") in _SUBMODULES
    if type(member) is not types.BuiltinFunctionType or not GPU_BINDING.match(member.__name__):
        return False
    return member.__module__ == "torch._C" and not member.__name__.startswith("_mps_")


def _remove_bindings() -> None:
    """Delete the real bindings. Where a module of torch has imported one by name, leave what a CPU build has."""
    compiled = vars(torch._C)
    bindings = list(real_bindings())
    for binding in bindings:
        del binding.members[binding.name]
    for binding in bindings:
        is_imported_by_name = binding.members is not compiled
        if binding.own_name.startswith("torch._C."):  # a submodule
            sys.modules.pop(binding.own_name, None)
            if is_imported_by_name:
                binding.members[binding.name] = None
        elif is_imported_by_name:
            placeholder = lacking(f"torch._C.{binding.own_name}")
            binding.members[binding.name] = placeholder
            compiled[binding.own_name] = placeholder
