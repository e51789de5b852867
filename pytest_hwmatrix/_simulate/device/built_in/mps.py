"""`torch.mps`, by supplying what it asks of a macOS build."""

import itertools
from typing import Any

import torch

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.built_in.binding import Shim
from pytest_hwmatrix._simulate.device.torch_internals import aten_operator
from pytest_hwmatrix._simulate.limits import lacking


def _attention(
    query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, *arguments: Any, **options: Any
) -> Any:
    """torch's own would ask for a choice of kernels, which only a macOS build can answer."""
    # Without a gradient it takes `_scaled_dot_product_attention_math_for_mps` (native/transformers/attention.cpp).
    if dropout and not (torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))):
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    return aten_operator("_scaled_dot_product_attention_math")(query, key, value, mask, dropout, *arguments, **options)[
        0
    ]


def provide(shim: Shim, simulation: Simulation, aten: Any) -> list[Any]:
    for key in ("MPS", "AutogradMPS"):
        aten.impl("scaled_dot_product_attention", _attention, key)
    events: dict[int, Any] = {}
    numbers = itertools.count(1)

    def acquire_event(enable_timing: bool) -> int:
        events[number := next(numbers)] = torch.Event("mps", enable_timing=enable_timing)
        return number

    functions = {
        "is_available": lambda: True,
        "is_in_bad_fork": lambda: bool(shim.state.bad_fork),
        "is_on_macos_or_newer": lambda major, minor: True,
        "get_name": lambda: simulation.devices[0].name,
        "get_default_generator": lambda: shim.default_generator(0),
        "deviceSynchronize": lambda: torch.accelerator.current_stream().synchronize(),
        "emptyCache": shim.empty_cache,
        "currentAllocatedMemory": lambda: shim.usage[0].bytes,
        "driverAllocatedMemory": lambda: shim.usage[0].reserved,
        "recommendedMaxMemory": lambda: shim.usage[0].capacity,
        "acquireEvent": acquire_event,
        "releaseEvent": events.pop,
        "recordEvent": lambda number: events[number].record(),
        "waitForEvent": lambda number: events[number].wait(),
        "queryEvent": lambda number: events[number].query(),
        "synchronizeEvent": lambda number: events[number].synchronize(),
        "elapsedTimeOfEvents": lambda start, end: events[start].elapsed_time(events[end]),
        "compileShader": lacking("Metal"),
    }
    torch_internals.provide_bindings({"_has_mps": True, **{f"_mps_{name}": each for name, each in functions.items()}})
    torch_internals.replace(torch.mps, {"_is_in_bad_fork": functions["is_in_bad_fork"]})
    return []
