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
    """Patch each library's choice of a device when it is imported. A hook gets the device type and the module."""
    hooks: dict[str, Callable[[str, Any], None]] = {
        "transformers.testing_utils": _steer_testing_utils,
        "transformers.integrations.hub_kernels": _limit_hub_kernels,
    }
    if not simulation.needs_shim:
        hooks |= {
            "accelerate.utils.imports": _steer_accelerate,
            "transformers.training_args": _steer_trainer,
            "transformers.pipelines.base": _steer_pipelines,
        }
    for module, hook in hooks.items():
        wrapt.register_post_import_hook(functools.partial(_after_import, hook, simulation.device_type), module)


def _after_import(hook: Callable[[str, Any], None], name: str, module: Any) -> None:
    """Call the hook now, or else when the module's import has finished.

    The module may be the very one that is importing torch, and so have defined nothing yet.
    """
    importing = sys._getframe()
    while importing.f_back is not None and importing.f_globals is not vars(module):
        importing = importing.f_back
    if importing.f_globals is not vars(module) or importing.f_code.co_name != "<module>":
        hook(name, module)
        return
    original = type(module.__spec__)

    class WatchedSpec(original):  # type: ignore[misc,valid-type]
        """A module's spec that notices when importlib marks the import as finished."""

        def __setattr__(self, attribute: str, value: object) -> None:
            super().__setattr__(attribute, value)
            if attribute == "_initializing" and not value:
                self.__class__ = original
                hook(name, module)

    module.__spec__.__class__ = WatchedSpec


def _steer_accelerate(name: str, imports: Any) -> None:
    """Replace accelerate's search for a backend, in each of its modules that has imported that function."""
    original = getattr(imports, "get_torch_accelerator_backend", None)
    if original is None:  # before accelerate 1.16
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", name)
        return

    def simulated_backend(check_available: bool = True) -> tuple[str, Any]:
        return name, getattr(torch, name)

    modules = [module for module_name, module in sys.modules.items() if module_name.startswith("accelerate")]
    for module in modules:
        if vars(module).get("get_torch_accelerator_backend") is original:
            vars(module)["get_torch_accelerator_backend"] = simulated_backend


def _steer_trainer(name: str, training_args: Any) -> None:
    """Have `TrainingArguments` choose the device, unless the user has chosen one."""
    choice = private_attribute(training_args.TrainingArguments, "_setup_devices", "transformers")
    original = choice.func

    def choose(arguments: Any) -> Any:
        user_has_chosen = arguments.use_cpu or "ACCELERATE_TORCH_DEVICE" in os.environ
        wanted = {} if user_has_chosen else {"ACCELERATE_TORCH_DEVICE": name}
        with mock.patch.dict(os.environ, wanted):
            return original(arguments)

    choice.func = choose


def _steer_pipelines(name: str, base: Any) -> None:
    """Put a pipeline on the device, if it is given no device or only an index, and its model has no device map."""

    @wrapt.patch_function_wrapper(base, "Pipeline.__init__")  # type: ignore[untyped-decorator]
    def choose(original: Any, pipeline: Any, args: Any, kwargs: Any) -> None:
        model = kwargs.get("model") or args[0]
        device_map = getattr(model, "hf_device_map", None)
        device = kwargs.get("device")
        is_index = isinstance(device, int) and device >= 0
        if device_map is None and (device is None or is_index):
            kwargs["device"] = f"{name}:{device or 0}"
        # It rejects the names of vendors whose package it does not find.
        with mock.patch.object(base, f"is_torch_{name}_available", lambda *args, **kwargs: True, create=True):
            original(*args, **kwargs)
        if device_map is not None:
            pipeline.device = pipeline.model.device


def _limit_hub_kernels(name: str, hub_kernels: Any) -> None:
    """Make a request for the Hub's kernels a limit, if it is the simulation that has turned them off."""
    original = getattr(hub_kernels, "_ensure_kernels_enabled", None)  # older releases only warn

    def ensure_enabled() -> None:
        if os.environ.get("USE_HUB_KERNELS") == NO_HUB_KERNELS:
            raise SimulationLimitError("kernels from the Hugging Face Hub")
        if original is not None:
            original()

    hub_kernels._ensure_kernels_enabled = ensure_enabled


def _steer_testing_utils(name: str, testing_utils: Any) -> None:
    """Make the device transformers' `torch_device`, and enter its functions in tables such as `BACKEND_EMPTY_CACHE`."""
    if "TRANSFORMERS_TEST_DEVICE" in os.environ or name == "cuda":
        return
    testing_utils.torch_device = name
    device_module = torch.get_device_module(name)
    for table_name, table in vars(testing_utils).items():
        if not table_name.startswith("BACKEND_"):
            continue
        function = getattr(device_module, table_name.removeprefix("BACKEND_").lower(), None)
        if function is not None:
            table[name] = function
