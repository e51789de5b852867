"""Makes `import torch` register the simulated device, in this process and in all that it starts."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_hwmatrix._model.backends import SIMULATION_VARIABLE
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.simulation import LOADER, Simulation, parse_simulation
from pytest_hwmatrix._probe.packages import is_installed, vendor_packages
from pytest_hwmatrix._simulate.autoload import autoload

_FOLDER_VARIABLE = "HWMATRIX_SIMULATED_SITE"
_ALTERNATIVE = "Use --hw-plan to see what would run on another machine."


@contextlib.contextmanager
def activated(simulation: Simulation) -> Iterator[None]:
    _refuse_clashes(simulation)
    with contextlib.ExitStack() as undo:
        folder = os.environ.get(_FOLDER_VARIABLE)
        if folder is None or not os.path.isdir(folder):  # otherwise a parent process owns it
            folder = _write_entry_point()
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
        variables = {
            SIMULATION_VARIABLE: str(simulation),
            _FOLDER_VARIABLE: folder,
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder])),
            # A hard-coded `.cuda()` has to fail here as it would on the simulated machine.
            "CUDA_VISIBLE_DEVICES": "",
            # Otherwise transformers looks for the real vendor's kernels, and refuses a vendor that has none.
            "USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "NO"),
        }
        for name, value in variables.items():
            undo.callback(_set_variable, name, os.environ.get(name))
            os.environ[name] = value
        if folder not in sys.path:
            sys.path.append(folder)
        if "torch" in sys.modules:
            try:
                autoload()
            except RuntimeError as error:
                raise InputError(f"--hw-simulate={simulation}: {error} {_ALTERNATIVE}") from None
        yield


def check_registered(request: str, inventory: Inventory) -> None:
    simulation = parse_simulation(request)
    backend = inventory.backend(simulation.name)
    if backend.status != "available":
        reason = next(iter(inventory.import_breakers.values()), backend.reason)
        raise InputError(f"--hw-simulate={simulation} does not work with this torch: {reason} {_ALTERNATIVE}")


def _refuse_clashes(simulation: Simulation) -> None:
    if not is_installed("torch"):
        raise InputError(f"--hw-simulate needs torch, which is not installed. Install it. {_ALTERNATIVE}")
    for package in vendor_packages(()):
        if package.loader != LOADER and (package.autoloads or package.backend == simulation.name):
            advice = (
                "torch has room for one such backend, so even sim needs an environment without that package."
                if package.autoloads
                else f"Use the neutral --hw-simulate=sim:{simulation.devices}."
            )
            raise InputError(
                f"--hw-simulate={simulation} clashes with the real backend in {package.module}. {advice} {_ALTERNATIVE}"
            )


def _write_entry_point() -> str:
    folder = tempfile.mkdtemp(prefix="hwmatrix-simulated-")
    metadata = Path(folder, "hwmatrix_simulated_device-1.dist-info")
    metadata.mkdir()
    for name, text in {
        "METADATA": "Metadata-Version: 2.1\nName: hwmatrix-simulated-device\nVersion: 1\n",
        "entry_points.txt": f"[torch.backends]\nhwmatrix_simulated = {LOADER}\n",
    }.items():
        (metadata / name).write_text(text, encoding="utf-8")
    return folder


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
