"""The value of `--hw-simulate`, as a machine."""

import dataclasses
import os
import re
from pathlib import Path

import psutil

from pytest_hwmatrix._model import dtypes
from pytest_hwmatrix._model.backends import BACKENDS, BUILT_IN, NVIDIA, meant_by, normalise
from pytest_hwmatrix._model.codec import FrozenDict
from pytest_hwmatrix._model.errors import InputError, did_you_mean
from pytest_hwmatrix._model.inventory import Backend, Inventory
from pytest_hwmatrix._model.simulation import LOADER, Simulation
from pytest_hwmatrix._select.machines import build_machine, load_machine, shipped_machines
from pytest_hwmatrix._vendors.base import Machine, vendor_of

#: The device types that the shim can give. torch refuses its other built-in ones without their real runtime.
_SHIM_TYPES = ("cuda", "mps")
_NAMES = [*(name for name in BACKENDS if name != "cpu"), "sim"]
_MAX_DEVICES = 64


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
        like = Machine("", float8=dtypes.FLOAT8)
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
