"""Makes the real torch answer as a CPU, XPU, ROCm or macOS build of torch 2.13 does, or as an older one."""

import os
import types
import warnings

import torch


def _keep_on_cpu(device_type, check=lambda tensor, device: None):
    real_to = torch.Tensor.to

    def to(tensor, target):
        if not str(target).startswith(device_type):
            return real_to(tensor, target)
        check(tensor, torch.device(target))
        return tensor

    torch.Tensor.to = to


def cpu():
    if os.environ.get("HWMATRIX_SIMULATED_SHIM"):  # the simulation, or the stand-in cards, have done more than this
        return
    torch.version.cuda = torch.version.hip = torch.version.xpu = None
    torch.cuda.is_available = torch.xpu.is_available = torch.backends.mps.is_built = lambda: False


def _counted_twice(module, early, real, describe):
    """Until the runtime has started, the count is a management library's (cuda/__init__.py, xpu/__init__.py)."""
    started = []

    def init():
        if not real:
            raise RuntimeError("No devices are available")
        started.append(True)

    def properties(index):
        init()
        assert index < real, "Invalid device id"
        return describe(index)

    vars(module).update(
        init=init,
        is_initialized=lambda: False,  # so that nothing asks the real module about its memory
        device_count=lambda: real if started else early,
        is_available=lambda: early > 0,
        get_device_properties=properties,
        set_device=lambda index: None,
        can_device_access_peer=lambda one, other: False,
    )


def xpu(cards=1):
    """Sysman knows nothing of ONEAPI_DEVICE_SELECTOR."""
    torch.version.xpu = "20250101"
    chosen = os.environ.get("ONEAPI_DEVICE_SELECTOR", "level_zero:*")
    real = cards if chosen == "level_zero:*" else len(chosen.split(",")) if chosen.startswith("level_zero:") else 0
    facts = {"name": "Intel Max 1100", "total_memory": 48 << 30, "architecture": 13136}
    _counted_twice(torch.xpu, cards, real, lambda index: types.SimpleNamespace(**facts, uuid=f"8680-{index + 1}"))
    torch.xpu.is_bf16_supported = lambda including_emulation=True: including_emulation
    _keep_on_cpu("xpu", lambda tensor, device: torch.xpu.get_device_properties(device.index))


def radeon(archs):
    """Cards without a serial number, of which HIP makes the UUID "XX" (ROCm 6.2, rocdevice.cpp)."""
    torch.version.hip = "6.4.43482"
    outer = os.environ.get("ROCR_VISIBLE_DEVICES")
    inner = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    left = [*map(int, outer.split(","))] if outer else range(len(archs))
    cards = [left[int(entry)] for entry in inner.split(",")] if inner else left

    def describe(index):
        arch = archs[cards[index]]
        place = {"pci_domain_id": 0, "pci_bus_id": 3 + cards[index], "pci_device_id": 0}
        facts = {"uuid": "58580000-0000-0000-0000-000000000000", "is_integrated": int(arch == "gfx1036")}
        return types.SimpleNamespace(name="AMD Radeon", total_memory=24 << 30, gcnArchName=arch, **place, **facts)

    def launch(tensor, device):
        if torch.cuda.get_device_properties(device.index).gcnArchName not in torch.cuda.get_arch_list():
            os.abort()

    early = len(left) if outer and "HIP_VISIBLE_DEVICES" not in os.environ else len(cards)
    _counted_twice(torch.cuda, early, len(cards), describe)
    torch.cuda.get_arch_list = lambda: ["gfx942", "gfx1100"]
    _keep_on_cpu("cuda", launch)


def mps(error=None):
    """`error` is what every allocation raises."""

    def allocate(tensor, device):
        if error:
            raise RuntimeError(error)
        if tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    vars(torch.backends.mps).update(is_built=lambda: True, is_available=lambda: True, get_name=lambda: "Apple M2")
    vars(torch.mps).update(is_available=lambda: True, recommended_max_memory=lambda: 10 << 30)
    torch.mps.synchronize = lambda: None
    _keep_on_cpu("mps", allocate)


def without_python_backends():
    del torch.utils.backend_registration._setup_privateuseone_for_python_backend


def native_kernel():
    """As torch 2.16 registers those that it has written in Triton, but where we don't look for them."""
    source = "torch.kept = torch.library.Library('aten', 'IMPL'); torch.kept.impl('_cslt_compress', abs, 'CUDA')"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(compile(source, "torch/_native/new.py", "exec"), {"torch": torch})


def wrong_gradients():
    backward = torch.Tensor.backward
    torch.Tensor.backward = lambda loss: backward(-loss if loss.is_cuda else loss)
