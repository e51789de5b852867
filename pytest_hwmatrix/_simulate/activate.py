"""Makes `import torch` register the simulated device, in this process and in all that it starts."""

import contextlib
import dataclasses
import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import psutil

from pytest_hwmatrix._lease import name_simulated_run
from pytest_hwmatrix._model.backends import (
    BACKENDS,
    BUILT_IN,
    MASK_VARIABLES,
    NVIDIA,
    SIMULATION_VARIABLE,
    meant_by,
    normalise,
)
from pytest_hwmatrix._model.codec import FrozenDict, encode
from pytest_hwmatrix._model.errors import InputError, did_you_mean
from pytest_hwmatrix._model.files import Scratch
from pytest_hwmatrix._model.inventory import OLDEST_TO_SIMULATE, Backend, Inventory, is_older
from pytest_hwmatrix._model.needs import FLOAT8
from pytest_hwmatrix._model.simulation import LOADER, MACHINE_FILE, Simulation
from pytest_hwmatrix._model.variables import FOLDER_VARIABLE, NO_HUB_KERNELS, RUN_VARIABLE, SHIM_VARIABLE
from pytest_hwmatrix._probe.detect import cache_folder
from pytest_hwmatrix._probe.host import is_installed, vendor_packages
from pytest_hwmatrix._select.machines import build_machine, load_machine, shipped_machines
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._simulate.autoload import autoload
from pytest_hwmatrix._simulate.children import bootstrap, inheritance
from pytest_hwmatrix._simulate.installed_torch import torch_build, torch_folder
from pytest_hwmatrix._simulate.real_drivers import hiding_variables, load_stubs
from pytest_hwmatrix._simulate.shim.build import built_shim, check_once
from pytest_hwmatrix._system import NAME as SYSTEM
from pytest_hwmatrix._vendors.base import Machine
from pytest_hwmatrix._vendors.lookup import vendor_of

_REQUEST_VARIABLE = "HWMATRIX_SIMULATED_REQUEST"
_ALTERNATIVE = "Use --hw-plan to see what would run on another machine."
#: The device types that the shim can give. torch refuses its other built-in ones without their real runtime.
_SHIM_TYPES = ("cuda", "mps")
_NAMES = [*(name for name in BACKENDS if name != "cpu"), "sim"]
_MAX_DEVICES = 64
#: The name of the copy of `bootstrap.py` in the run's folder.
_BOOTSTRAP = "hwmatrix_simulated"
_ENTRY_POINT = f"{_BOOTSTRAP}:autoload"


@contextlib.contextmanager
def activated(settings: Settings, folder: Path, progress: Callable[[str], None]) -> Iterator[None]:
    """`folder` is where a recording's path starts. Raises `InputError`."""
    request = str(settings.simulate)
    inherited = os.environ.get(FOLDER_VARIABLE, "")
    if os.environ.get(_REQUEST_VARIABLE) == request and bootstrap.has_the_runs_torch(inherited):
        with _in_this_process(request, inherited):  # a parent process has done the rest
            yield
        return
    simulation = parse_simulation(request, folder)
    _refuse_clashes(request, simulation)
    version = str(torch_build()["__version__"])
    simulation = _on_this_host(simulation, version)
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
            RUN_VARIABLE: name_simulated_run(os.environ),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")])),
            # Otherwise transformers looks for the real vendor's kernels, and refuses a vendor that has none.
            "USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", NO_HUB_KERNELS),
        }
        undo.enter_context(mock.patch.dict(os.environ, variables))
        if simulation.needs_shim:
            try:
                _use_shim(simulation.device_type, cache_folder(settings) or site, progress)
            except InputError as error:
                instead = _ALTERNATIVE if is_too_old else "--hw-simulate=sim:2 works without that."
                raise InputError(f"--hw-simulate={request}: {error} {instead}") from None
        else:  # a hard-coded `.cuda()` has to fail here if it would on the simulated machine
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        undo.enter_context(_in_this_process(request, str(site)))
        yield


def _use_shim(device_type: str, cache: Path, progress: Callable[[str], None]) -> None:
    shim = built_shim(device_type, cache, progress)
    for name in MASK_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(hiding_variables(shim, torch_build()) | {SHIM_VARIABLE: str(shim)})
    load_stubs(shim)
    check_once(shim, device_type)


@contextlib.contextmanager
def _in_this_process(request: str, site: str) -> Iterator[None]:
    """Give this process the device, now or when it imports torch, and have it pass the simulation on."""
    if site not in sys.path:  # xdist gives its workers the path from before the simulation
        sys.path.append(site)
    if "torch" in sys.modules:
        try:
            autoload()
        except (RuntimeError, InputError) as error:
            raise InputError(f"--hw-simulate={request}: {error} {_ALTERNATIVE}") from None
    hook = bootstrap.AfterTorch(autoload)
    sys.meta_path.insert(0, hook)
    try:
        with inheritance.passing_on():
            yield
    finally:
        if hook in sys.meta_path:  # a test may have replaced the list
            sys.meta_path.remove(hook)


def _refuse_clashes(request: str, simulation: Simulation) -> None:
    if not is_installed("torch"):
        raise InputError(f"--hw-simulate needs torch, which is not installed. Install it. {_ALTERNATIVE}")
    for package in vendor_packages(()):
        if package.loader != _ENTRY_POINT and (package.autoloads or package.backend == simulation.backend):
            advice = (
                "torch has room for one such backend, so even sim needs an environment without that package."
                if package.autoloads
                else f"Use the neutral --hw-simulate=sim:{len(simulation.devices)}."
            )
            raise InputError(
                f"--hw-simulate={request} clashes with the real backend in {package.module}. {advice} {_ALTERNATIVE}"
            )


def _write_site(simulation: Simulation, folder: Path) -> None:
    """Fill the folder that each process of the run has on its path."""
    metadata = "hwmatrix_simulated_device-1.dist-info"
    (folder / metadata).mkdir()
    texts = {
        MACHINE_FILE: json.dumps(encode(simulation.machine)),
        "sitecustomize.py": f"import {_BOOTSTRAP}\n\n{_BOOTSTRAP}.start()\n",
        f"{metadata}/METADATA": "Metadata-Version: 2.1\nName: hwmatrix-simulated-device\nVersion: 1\n",
        f"{metadata}/entry_points.txt": f"[torch.backends]\nhwmatrix_simulated = {_ENTRY_POINT}\n",
        bootstrap.PACKAGE_FILE: str(Path(__file__).parents[1]),
        bootstrap.PREFIX_FILE: sys.prefix,
        bootstrap.PYTHON_FILE: sys.implementation.cache_tag,
    }
    for name, text in texts.items():
        (folder / name).write_bytes(os.fsencode(text))
    shutil.copyfile(bootstrap.__file__, folder / f"{_BOOTSTRAP}.py")
    shutil.copyfile(torch_folder() / "version.py", folder / bootstrap.TORCH_FILE)


def parse_simulation(text: str, folder: Path) -> Simulation:
    name, colon, count = map(normalise, text.partition(":"))
    if name in _NAMES:
        most = _MAX_DEVICES if name == "sim" or BACKENDS[name].indexed else 1
        if colon and not (re.fullmatch("[0-9]{1,3}", count) and 1 <= int(count) <= most):
            raise InputError(
                f"--hw-simulate={text}: the count should be from 1 to {most}, as in {name}:{min(2, most)}."
            )
        machine = _plain_machine(name, int(count) if colon else 1)
    elif normalise(text) in shipped_machines() or os.path.exists(folder / os.path.expanduser(text)):
        machine = load_machine(text, folder)
    else:
        raise InputError(
            f"--hw-simulate={text} is no backend, shipped machine or file; "
            f"{did_you_mean(meant_by(name), [*_NAMES, *shipped_machines()])} `hwmatrix machines` lists the machines."
        )
    return _simulation_of(machine, text)


def _plain_machine(name: str, count: int) -> Inventory:
    """Devices on PCIe, with as much memory as the host."""
    memory_gib = psutil.virtual_memory().total / (1 << 30)
    if name not in BUILT_IN:
        like = Machine("", float8=FLOAT8)
    else:
        machines = vendor_of(name).machines
        like = machines["a100x8"] if name == NVIDIA else next(iter(machines.values()))
    summary = f"{count} simulated {name}"
    plain = Machine(summary, count, f"Simulated {name}", memory_gib, like.arch)
    return build_machine(name, plain._replace(float8=like.float8, lacks=like.lacks))


def _simulation_of(machine: Inventory, text: str) -> Simulation:
    name, *others = [name for name, found in machine.backends.items() if found.devices and name != "cpu"] or ["cpu"]
    found = machine.backend(name)
    instead = "--hw-simulate=sim:2 catches placement bugs, and --hw-plan shows what would run on a machine."
    if others:
        raise InputError(f"--hw-simulate={text}: it has both {name} and {others[0]}, and torch takes one. {instead}")
    if name in BUILT_IN and found.device_string not in (*_SHIM_TYPES, "cpu"):
        raise InputError(f"--hw-simulate={text}: torch can't make {name} tensors without their real runtime. {instead}")
    if len(found.devices) > _MAX_DEVICES:
        raise InputError(f"--hw-simulate={text}: it has more than {_MAX_DEVICES} devices. {instead}")
    # A recording's faulty devices are left out, and the others close up, as under a mask.
    index_of = {device.index: index for index, device in enumerate(found.devices)}
    peers = [(index_of[one], index_of[other]) for one, other in found.peers or () if {one, other} <= index_of.keys()]
    simulated = Backend(
        status="available",
        device_string=found.device_string,
        devices=tuple(dataclasses.replace(device, index=index_of[device.index]) for device in found.devices),
        collective=found.collective if name in BUILT_IN else "gloo",
        peers=None if found.peers is None else tuple(peers),
        loader=LOADER,
    )
    return Simulation(name, dataclasses.replace(machine, evidence="simulated", backends=FrozenDict({name: simulated})))


def _on_this_host(simulation: Simulation, torch_version: str) -> Simulation:
    """Its whole inventory, since a machine that we describe ourselves needs no probe."""
    backends = {
        name: Backend(status="absent", reason="this run is simulated", device_string=spec.device_string)
        for name, spec in BACKENDS.items()
    }
    host = build_machine("cpu", Machine("")).backend("cpu")
    processor = dataclasses.replace(
        host.devices[0], arch=platform.machine(), memory_bytes=psutil.virtual_memory().total
    )
    backends |= {**simulation.machine.backends, "cpu": dataclasses.replace(host, devices=(processor,))}
    machine = dataclasses.replace(
        simulation.machine,
        platform=SYSTEM,
        backends=FrozenDict(backends),
        versions=FrozenDict({**simulation.machine.versions, "torch": torch_version}),
        host_collectives=("gloo",),
        masks=FrozenDict(),
        import_breakers=FrozenDict(),
    )
    return simulation._replace(machine=machine)
