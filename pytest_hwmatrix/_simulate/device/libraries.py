"""Has transformers and accelerate choose the simulated device, as they would choose the real one.

They find `cuda` by themselves. For the others they look for the vendor's package, and pretending to have that would
lead them to its kernels. So only their choice of a device is changed, once each has been imported.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import wrapt

from pytest_hwmatrix._model.errors import private_attribute
from pytest_hwmatrix._model.simulation import Simulation
from pytest_hwmatrix._model.variables import NO_HUB_KERNELS
from pytest_hwmatrix._simulate.limits import SimulationLimitError


def steer_to(simulation: Simulation) -> None:
    hooks: dict[str, Callable[[str, Any], None]] = {
        "transformers.testing_utils": _test_device,
        "transformers.integrations.hub_kernels": _hub_kernels,
    }
    if not simulation.needs_shim:
        hooks |= {
            "accelerate.utils.imports": _accelerator_backend,
            "transformers.training_args": _training_device,
            "transformers.pipelines.base": _pipeline_device,
        }
    for module, hook in hooks.items():
        wrapt.register_post_import_hook(functools.partial(_once_whole, hook, simulation.device_type), module)


def _once_whole(hook: Callable[[str, Any], None], name: str, module: Any) -> None:
    """A module may be the very one that is importing torch, and so has defined nothing yet."""
    importing = sys._getframe()
    while importing.f_back is not None and importing.f_globals is not vars(module):
        importing = importing.f_back
    if importing.f_globals is not vars(module) or importing.f_code.co_name != "<module>":
        hook(name, module)
        return
    stock = type(module.__spec__)

    class WatchedSpec(stock):  # type: ignore[misc,valid-type]
        def __setattr__(self, attribute: str, value: object) -> None:
            super().__setattr__(attribute, value)
            if attribute == "_initializing" and not value:
                self.__class__ = stock
                hook(name, module)

    module.__spec__.__class__ = WatchedSpec


def _accelerator_backend(name: str, imports: Any) -> None:
    stock = getattr(imports, "get_torch_accelerator_backend", None)
    if stock is None:  # before accelerate 1.16
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", name)
        return
    for module in [module for key, module in sys.modules.items() if key.startswith("accelerate")]:
        if vars(module).get("get_torch_accelerator_backend") is stock:
            module.get_torch_accelerator_backend = lambda check_available=True: (name, getattr(torch, name))  # type: ignore[attr-defined]


def _training_device(name: str, training_args: Any) -> None:
    choice = private_attribute(training_args.TrainingArguments, "_setup_devices", "transformers")
    stock = choice.func

    def choose(arguments: Any) -> Any:
        wanted = (
            {} if arguments.use_cpu or "ACCELERATE_TORCH_DEVICE" in os.environ else {"ACCELERATE_TORCH_DEVICE": name}
        )
        with mock.patch.dict(os.environ, wanted):
            return stock(arguments)

    choice.func = choose


def _pipeline_device(name: str, base: Any) -> None:
    @wrapt.patch_function_wrapper(base, "Pipeline.__init__")  # type: ignore[untyped-decorator]
    def choose(stock: Any, pipeline: Any, args: Any, kwargs: Any) -> None:
        device, device_map = kwargs.get("device"), getattr(kwargs.get("model") or args[0], "hf_device_map", None)
        if device_map is None and (device is None or (isinstance(device, int) and device >= 0)):
            kwargs["device"] = f"{name}:{device or 0}"
        # It refuses the names of vendors whose package it does not find.
        with mock.patch.object(base, f"is_torch_{name}_available", lambda *args, **kwargs: True, create=True):
            stock(*args, **kwargs)
        if device_map is not None:
            pipeline.device = pipeline.model.device


def _hub_kernels(name: str, hub_kernels: Any) -> None:
    stock = getattr(hub_kernels, "_ensure_kernels_enabled", None)  # older releases only warn

    def ensure_enabled() -> None:
        if os.environ.get("USE_HUB_KERNELS") == NO_HUB_KERNELS:
            raise SimulationLimitError("kernels from the Hugging Face Hub")
        if stock is not None:
            stock()

    hub_kernels._ensure_kernels_enabled = ensure_enabled


def _test_device(name: str, testing_utils: Any) -> None:
    if "TRANSFORMERS_TEST_DEVICE" in os.environ or name == "cuda":
        return
    testing_utils.torch_device = name
    for table, entries in vars(testing_utils).items():
        function = getattr(torch.get_device_module(name), table.removeprefix("BACKEND_").lower(), None)
        if table.startswith("BACKEND_") and function is not None:
            entries[name] = function
