"""Loads the shim, and tells it which operators the real backend has and how each checks its arguments."""

import os
from typing import Any

import torch

from pytest_hwmatrix._model.simulation import Simulation, shim_path
from pytest_hwmatrix._simulate import installed_torch, limits
from pytest_hwmatrix._simulate.device import private, substitutes
from pytest_hwmatrix._simulate.device.built_in import cuda, mps, real_build
from pytest_hwmatrix._simulate.device.built_in.binding import Rules, Shim
from pytest_hwmatrix._simulate.device.private import aten_operator

__tracebackhide__ = True
_IN_THE_SHIM = ("empty.memory_format", "empty_strided", "copy_", "is_pinned")
# Composites that would look for cuDNN or Metal, or call a GPU's kernel past the dispatcher.
_WHOLE_ON_HOST = ("convolution", "convolution_backward", "_convolution", "ldexp.Tensor", "ldexp.out", "ldexp_")
# MPSFallback.mm runs these on the CPU without being asked.
_MPS_FALLBACKS = ("embedding_renorm_", "_linalg_svd.U", "_slow_conv2d_forward")
_COMPOSITE = {"CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd"}


def register(simulation: Simulation) -> tuple[str, list[Any]]:
    """Returns the dispatch key, and what has to stay alive."""
    key, operators = simulation.device_type.upper(), installed_torch.stored_operators(shim_path())
    real_build.remove_accelerators()
    shim = Shim(simulation)
    limits.sources.append(shim.take_limit)
    dtypes, on_cpu = installed_torch.read_dtypes(simulation.backend), private.names_with_kernel("aten", "CPU")
    falls_back = key == "MPS" and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") != "0"
    for name in {*on_cpu, *_WHOLE_ON_HOST} - {*_IN_THE_SHIM, *substitutes.KERNELS}:
        record = operators.get(name)
        exists = record is not None and not {key, *_COMPOSITE}.isdisjoint(record.kernels)
        if record is not None and (exists or falls_back or (key == "MPS" and name in _MPS_FALLBACKS)):
            shim.run_on_host(name, _rules(name, record, dtypes))

    def without_kernel(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = private.schema_of(operator).name + f".{private.schema_of(operator).overload_name}".rstrip(".")
        record = operators.get(name.removeprefix("aten::"))
        if record is not None and key in record.kernels:
            raise limits.SimulationLimitError(f"{name}, which only {key} has a kernel for")
        if record is None and not private.is_defined_in_python(name):
            raise limits.SimulationLimitError(f"the {key} kernel of a compiled extension, {name}")
        if key == "MPS":
            raise NotImplementedError(
                f"The operator '{name}' is not currently implemented for the MPS device. As a temporary fix, you can "
                "set the environment variable `PYTORCH_ENABLE_MPS_FALLBACK=1` to use the CPU as a fallback for this op."
            )
        raise NotImplementedError(f"Could not run '{name}' with arguments from the '{key}' backend.")

    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(without_kernel, key)
    if key == "CUDA":
        cuda.provide(shim, simulation)
    else:
        mps.provide(shim, simulation, aten)
    private.override_accelerator_hooks(shim.accelerator_hooks())
    return key, [everything, aten]


def _rules(name: str, record: installed_torch.Record, dtypes: dict[str, dict[str, list[str]]]) -> Rules:
    packet = name.partition(".")[0]
    host_names = substitutes.HOST_ARGUMENTS.get(packet)
    arguments = private.schema_of(aten_operator(name)).arguments if host_names else []
    own = dtypes.get(packet.removesuffix("_"), {})
    forward = dtypes.get(packet.partition("_backward")[0], {})
    return Rules(
        is_metadata_only=record.is_view or (packet in ("set_", "is_set_to", "resize_") and name != "set_"),
        is_strict=record.is_strict,
        waits=record.waits,
        host_arguments=sum(1 << at for at, argument in enumerate(arguments) if argument.name in (host_names or ())),
        missing_dtypes=private.dtype_bits(own.get("missing", ())),
        widened_dtypes=private.dtype_bits(forward.get("extra", ())),
    )
