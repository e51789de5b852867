"""Makes the real torch answer as a CPU, an XPU or a macOS build does, or as an older one."""

import types

import torch


def _keep_on_cpu(device_type, lacks_float64=False):
    real_to = torch.Tensor.to

    def to(tensor, target):
        if not str(target).startswith(device_type):
            return real_to(tensor, target)
        if lacks_float64 and tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return tensor

    torch.Tensor.to = to


def cpu():
    torch.version.cuda = torch.version.hip = torch.version.xpu = None
    torch.cuda.is_available = torch.xpu.is_available = torch.backends.mps.is_built = lambda: False


def xpu():
    torch.version.xpu = "20250101"
    properties = types.SimpleNamespace(name="Intel Max 1100", total_memory=48 << 30, architecture=13136, uuid="8680-1")
    vars(torch.xpu).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_properties=lambda index: properties,
        is_bf16_supported=lambda including_emulation=True: including_emulation,
    )
    _keep_on_cpu("xpu")


def mps():
    vars(torch.backends.mps).update(is_built=lambda: True, is_available=lambda: True, get_name=lambda: "Apple M2")
    vars(torch.mps).update(is_available=lambda: True, recommended_max_memory=lambda: 10 << 30)
    torch.mps.synchronize = lambda: None
    _keep_on_cpu("mps", lacks_float64=True)


def without_python_backends():
    del torch.utils.backend_registration._setup_privateuseone_for_python_backend
