"""Supplies what `torch.mps` asks of a macOS build."""

import itertools
from typing import Any

import torch

from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.built_in.binding import Shim
from pytest_hwmatrix._simulate.limits import lacking


def provide(shim: Shim, simulation: Simulation, aten: Any) -> None:
    """Make `torch.mps` work on the simulated device."""
    for key in ("MPS", "AutogradMPS"):
        aten.impl("scaled_dot_product_attention", _attention, key)
    torch_internals.provide_bindings(
        {
            "_has_mps": True,
            "_mps_is_available": lambda: True,
            "_mps_is_in_bad_fork": shim.is_in_bad_fork,
            "_mps_is_on_macos_or_newer": lambda major, minor: True,
            "_mps_get_name": lambda: simulation.devices[0].name,
            "_mps_get_default_generator": lambda: shim.default_generator(0),
            "_mps_deviceSynchronize": lambda: torch.accelerator.current_stream().synchronize(),
            "_mps_emptyCache": torch.accelerator.empty_cache,
            "_mps_currentAllocatedMemory": lambda: torch.accelerator.memory_allocated(0),
            "_mps_driverAllocatedMemory": lambda: shim.reserved_bytes(0),
            "_mps_recommendedMaxMemory": lambda: shim.capacity(0),
            "_mps_compileShader": lacking("Metal"),
        }
    )
    torch_internals.replace(torch.mps, {"_is_in_bad_fork": shim.is_in_bad_fork})
    _provide_events()


def _provide_events() -> None:
    """Supply the functions of `torch.mps.Event`, which knows an event by its number."""
    events: dict[int, Any] = {}
    numbers = itertools.count(1)

    def acquire_event(enable_timing: bool) -> int:
        number = next(numbers)
        events[number] = torch.Event("mps", enable_timing=enable_timing)
        return number

    torch_internals.provide_bindings(
        {
            "_mps_acquireEvent": acquire_event,
            "_mps_releaseEvent": events.pop,
            "_mps_recordEvent": lambda number: events[number].record(),
            "_mps_waitForEvent": lambda number: events[number].wait(),
            "_mps_queryEvent": lambda number: events[number].query(),
            "_mps_synchronizeEvent": lambda number: events[number].synchronize(),
            "_mps_elapsedTimeOfEvents": lambda start, end: events[start].elapsed_time(events[end]),
        }
    )


def _attention(
    query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, *arguments: Any, **options: Any
) -> Any:
    """Compute attention as a Mac does. torch's own would ask for a choice of kernels, which only a macOS build has."""
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    # Without a gradient it takes `_scaled_dot_product_attention_math_for_mps` (native/transformers/attention.cpp).
    if dropout and not needs_gradient:
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    plain_attention = torch_internals.aten_operator("_scaled_dot_product_attention_math")
    output, _weights = plain_attention(query, key, value, mask, dropout, *arguments, **options)
    return output
