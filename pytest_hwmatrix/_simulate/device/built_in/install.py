"""Loads the shim, and tells it which operators the real backend has and how each checks its arguments."""

import os
from typing import Any

import torch

from pytest_hwmatrix._model.simulation import Simulation, shim_path
from pytest_hwmatrix._simulate import installed_torch, limits
from pytest_hwmatrix._simulate.children import in_child
from pytest_hwmatrix._simulate.device import substitutes, torch_internals
from pytest_hwmatrix._simulate.device.built_in import cuda, kernel_rules, mps, real_build
from pytest_hwmatrix._simulate.device.built_in.binding import Rules, Shim
from pytest_hwmatrix._simulate.device.seeds import seed_at_random
from pytest_hwmatrix._simulate.device.torch_internals import aten_operator
from pytest_hwmatrix._simulate.log import LOG
from pytest_hwmatrix._torch.private import defaults_of

__tracebackhide__ = True
_IN_THE_SHIM = ("empty.memory_format", "empty_strided", "copy_", "is_pinned", "_fused_sdp_choice")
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
    LOG.share_with(shim)
    generators = [shim.default_generator(index) for index in range(len(simulation.devices))]
    seed_at_random(generators, lambda: bool(shim.state.bad_fork))
    in_child.with_device(shim.report_use)
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    kept = cuda.provide(shim, simulation, aten) if key == "CUDA" else mps.provide(shim, simulation, aten)
    rules = _KernelRules(shim, simulation.backend)
    on_cpu = torch_internals.names_with_kernel("aten", "CPU")
    falls_back = key == "MPS" and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") != "0"
    for name in {*on_cpu, *_WHOLE_ON_HOST} - {*_IN_THE_SHIM, *substitutes.KERNELS}:
        record = operators.get(name)
        exists = record is not None and not {key, *_COMPOSITE}.isdisjoint(record.kernels)
        if record is not None and (exists or falls_back or (key == "MPS" and name in _MPS_FALLBACKS)):
            shim.run_on_host(name, rules.for_operator(name, record))

    def without_kernel(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = torch_internals.schema_of(
            operator
        ).name + f".{torch_internals.schema_of(operator).overload_name}".rstrip(".")
        record = operators.get(name.removeprefix("aten::"))
        if record is not None and key in record.kernels:
            raise limits.SimulationLimitError(f"{name}, which only {key} has a kernel for")
        if record is None and not name.startswith("c10d::") and not torch_internals.is_defined_in_python(name):
            raise limits.SimulationLimitError(f"the {key} kernel of a compiled extension, {name}")
        if key == "MPS":
            raise NotImplementedError(
                f"The operator '{name}' is not currently implemented for the MPS device. As a temporary fix, you can "
                "set the environment variable `PYTORCH_ENABLE_MPS_FALLBACK=1` to use the CPU as a fallback for this op."
            )
        raise NotImplementedError(f"Could not run '{name}' with arguments from the '{key}' backend.")

    everything.fallback(without_kernel, key)
    torch_internals.override_accelerator_hooks(shim.accelerator_hooks())
    return key, [everything, aten, *kept]


class _KernelRules:
    """Those that hold for every call go to the shim at once. It asks about the others."""

    def __init__(self, shim: Shim, backend: str) -> None:
        self._dtypes, self._is_mps = installed_torch.read_dtypes(backend), backend == "mps"
        self._alerts = {} if self._is_mps else kernel_rules.alerts()
        self._refusals = kernel_rules.MPS_REFUSALS if self._is_mps else {}
        shim.answer("objection(str name, Any[] arguments) -> str?", self._objection)
        shim.answer("waits(str name, Any[] arguments) -> bool", self._waits)

    def for_operator(self, name: str, record: installed_torch.Record) -> Rules:
        packet = name.partition(".")[0]
        stem = packet.removesuffix("_")
        asserted, harmless_value = kernel_rules.ASSERTED.get(packet) or kernel_rules.ASSERTED.get(stem, ((), 0))
        inspected = Rules.IN_DETERMINISTIC_MODE if self._alert_for(packet) else 0
        return Rules(
            is_view=record.is_view,
            is_metadata_only=packet in ("set_", "is_set_to", "resize_") and name != "set_",
            is_strict=record.is_strict,
            host_arguments=_positions(name, substitutes.HOST_ARGUMENTS.get(packet, ())),
            missing_dtypes=torch_internals.dtype_bits(self._dtypes.get(stem, {}).get("missing", ())),
            widened_dtypes=torch_internals.dtype_bits(
                self._dtypes.get(packet.partition("_backward")[0], {}).get("extra", ())
            ),
            waits=record.waits or packet in kernel_rules.WAITS,
            is_inspected=Rules.ALWAYS if packet in self._refusals else inspected,
            is_indexed=not {"index", "indices"}.isdisjoint(asserted) or stem.startswith("masked_"),
            asserted_arguments=0 if self._is_mps else _positions(name, asserted),
            harmless_value=harmless_value,
        )

    def _alert_for(self, packet: str) -> kernel_rules.Alert | None:
        return self._alerts.get(packet) or self._alerts.get(packet.removesuffix("_"))

    def _objection(self, name: str, arguments: list[Any]) -> str | None:
        """The name of a kernel that is not deterministic. Raises where the device refuses the call."""
        packet, given = name.partition(".")[0], _by_name(name, arguments)
        if packet in self._refusals:
            self._refusals[packet](given)
        alert = self._alert_for(packet)
        return alert.kernel if alert and alert.applies(given) else None

    def _waits(self, name: str, arguments: list[Any]) -> bool:
        test = kernel_rules.WAITS.get(name.partition(".")[0])
        return test is None or test(_by_name(name, arguments))


def _by_name(operator: str, arguments: list[Any]) -> dict[str, Any]:
    return dict(zip(defaults_of(aten_operator(operator)), arguments, strict=True))


def _positions(operator: str, names: tuple[str, ...]) -> int:
    arguments = defaults_of(aten_operator(operator)) if names else ()
    return sum(1 << at for at, name in enumerate(arguments) if name in names)
