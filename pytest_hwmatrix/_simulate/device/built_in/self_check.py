"""Checks that the shim works with the installed torch, and that nothing of torch's real accelerator is left."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.built_in.real_build import real_bindings


def faults(device_type: str) -> Iterator[str]:
    """Yield a description of each fault. The simulated device must have been installed."""
    for operator, key, place in torch_internals.accelerator_kernels():
        if not _is_safe(place):
            yield f"{operator} still has its real {key} kernel, {place}"
    for binding in real_bindings():
        yield f"{binding.members['__name__']}.{binding.name} is still the real binding"
    yield from _faults_in_training(device_type)


def _is_safe(place: str) -> bool:
    """Say whether the kernel that was registered at this place is ours, or Python that only calls other operators."""
    if "shim.cpp:" in place:
        return True
    is_python = ".py:" in place or "/dev/null" in place
    launches_real_kernels = "torch/_native/" in place
    return is_python and not launches_real_kernels


def _faults_in_training(device_type: str) -> Iterator[str]:
    torch.manual_seed(0)
    model = torch.nn.ModuleList([torch.nn.Conv1d(4, 4, 1), torch.nn.LayerNorm(8)])
    inputs = torch.randn(2, 4, 8)
    on_cpu = _train_one_step(copy.deepcopy(model), inputs)
    on_device = _train_one_step(model.to(device_type), inputs.to(device_type))
    for name, value in on_device.items():
        if value.device.type != device_type:
            yield f"a training step leaves {name} on {value.device}"
        elif not torch.allclose(value.cpu(), on_cpu[name], atol=1e-4):
            yield f"a training step gives other values for {name} than on the CPU"


def _train_one_step(model: Any, inputs: Any) -> dict[str, Any]:
    """Train for one step, and return the loss and the new parameters by name."""
    convolution, norm = model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.01)
    one_head = norm(convolution(inputs)).unsqueeze(1)
    attended = torch.nn.functional.scaled_dot_product_attention(one_head, one_head, one_head)
    loss = (attended.squeeze(1) - inputs).square().mean()
    loss.backward()
    optimizer.step()
    return {"the loss": loss.detach(), **model.state_dict()}
