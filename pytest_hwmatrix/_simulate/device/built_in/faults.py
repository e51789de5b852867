"""What the self-check looks for."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import private
from pytest_hwmatrix._simulate.device.built_in.real_build import real_bindings


def faults(device_type: str) -> Iterator[str]:
    for operator, key, place in private.accelerator_kernels():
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
