"""Makes `import torch` register the simulated device, in this process and in all that it starts."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from pytest_hwmatrix._model.backends import MASK_VARIABLES, SIMULATION_VARIABLE
from pytest_hwmatrix._model.codec import encode
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.oldest_torch import OLDEST_TO_SIMULATE, is_older
from pytest_hwmatrix._model.simulation import (
    FOLDER_VARIABLE,
    LOADER,
    MACHINE_FILE,
    SHIM_VARIABLE,
    Simulation,
    active_simulation,
)
from pytest_hwmatrix._probe.detect import cache_folder
from pytest_hwmatrix._probe.packages import is_installed, vendor_packages
from pytest_hwmatrix._process.scratch import Scratch
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._simulate.autoload import autoload
from pytest_hwmatrix._simulate.installed_torch import torch_build
from pytest_hwmatrix._simulate.real_drivers import hiding_variables, load_stubs
from pytest_hwmatrix._simulate.request import parse_simulation
from pytest_hwmatrix._simulate.self_check import check_once
from pytest_hwmatrix._simulate.shim.build import built_shim

_REQUEST_VARIABLE = "HWMATRIX_SIMULATED_REQUEST"
_ALTERNATIVE = "Use --hw-plan to see what would run on another machine."


@contextlib.contextmanager
def activated(settings: Settings, folder: Path, progress: Callable[[str], None]) -> Iterator[None]:
    """`folder` is where a recording's path starts. Raises `InputError`."""
    request = str(settings.simulate)
    if os.environ.get(_REQUEST_VARIABLE) == request and os.path.isdir(os.environ[FOLDER_VARIABLE]):
        _put_on_path(request, os.environ[FOLDER_VARIABLE])  # xdist gives its workers the path from before that
        yield  # a parent process has done the rest
        return
    simulation = parse_simulation(request, folder)
    _refuse_clashes(request, simulation)
    version = str(torch_build()["__version__"])
    is_too_old = is_older(version, OLDEST_TO_SIMULATE)
    if is_too_old and simulation.backend != "cpu" and not simulation.needs_shim:
        needed = f"needs torch {OLDEST_TO_SIMULATE} or later, and this is {version}"
        raise InputError(f"--hw-simulate={request} {needed}. Upgrade torch. {_ALTERNATIVE}")
    with contextlib.ExitStack() as undo:
        site = undo.enter_context(contextlib.closing(Scratch("simulated-"))).path
        _write_site(simulation, site)
        variables = {
            SIMULATION_VARIABLE: simulation.backend,
            _REQUEST_VARIABLE: request,
            FOLDER_VARIABLE: str(site),
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(site)])),
            # Otherwise transformers looks for the real vendor's kernels, and refuses a vendor that has none.
            "USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "NO"),
        }
        _set_variables(variables, undo)
        if simulation.needs_shim:
            try:
                _use_shim(simulation.device_type, cache_folder(settings) or site, progress, undo)
            except InputError as error:
                instead = _ALTERNATIVE if is_too_old else "--hw-simulate=sim:2 works without that."
                raise InputError(f"--hw-simulate={request}: {error} {instead}") from None
        else:  # a hard-coded `.cuda()` has to fail here if it would on the simulated machine
            _set_variables({"CUDA_VISIBLE_DEVICES": ""}, undo)
        _put_on_path(request, str(site))
        yield


def _use_shim(device_type: str, cache: Path, progress: Callable[[str], None], undo: contextlib.ExitStack) -> None:
    shim = built_shim(device_type, cache, progress)
    hiding = hiding_variables(shim, torch_build())
    _set_variables({**dict.fromkeys(MASK_VARIABLES), **hiding, SHIM_VARIABLE: str(shim)}, undo)
    load_stubs(shim)
    check_once(shim, device_type)


def _put_on_path(request: str, site: str) -> None:
    if site not in sys.path:
        sys.path.append(site)
    if "torch" in sys.modules:
        try:
            autoload()
        except RuntimeError as error:
            raise InputError(f"--hw-simulate={request}: {error} {_ALTERNATIVE}") from None


def check_registered(request: str, inventory: Inventory) -> None:
    simulation = active_simulation()
    backend = inventory.backend(simulation.backend if simulation else request)
    if backend.status != "available":
        reason = next(iter(inventory.import_breakers.values()), backend.reason)
        raise InputError(f"--hw-simulate={request} does not work with this torch: {reason} {_ALTERNATIVE}")


def _refuse_clashes(request: str, simulation: Simulation) -> None:
    if not is_installed("torch"):
        raise InputError(f"--hw-simulate needs torch, which is not installed. Install it. {_ALTERNATIVE}")
    for package in vendor_packages(()):
        if package.loader != LOADER and (package.autoloads or package.backend == simulation.backend):
            advice = (
                "torch has room for one such backend, so even sim needs an environment without that package."
                if package.autoloads
                else f"Use the neutral --hw-simulate=sim:{len(simulation.devices)}."
            )
            raise InputError(
                f"--hw-simulate={request} clashes with the real backend in {package.module}. {advice} {_ALTERNATIVE}"
            )


def _write_site(simulation: Simulation, folder: Path) -> None:
    metadata = folder / "hwmatrix_simulated_device-1.dist-info"
    metadata.mkdir()
    (folder / MACHINE_FILE).write_text(json.dumps(encode(simulation.machine)), encoding="utf-8")
    for name, text in {
        "METADATA": "Metadata-Version: 2.1\nName: hwmatrix-simulated-device\nVersion: 1\n",
        "entry_points.txt": f"[torch.backends]\nhwmatrix_simulated = {LOADER}\n",
    }.items():
        (metadata / name).write_text(text, encoding="utf-8")


def _set_variables(variables: Mapping[str, str | None], undo: contextlib.ExitStack) -> None:
    for name, value in variables.items():
        undo.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
