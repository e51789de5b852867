"""Machines to plan against: the descriptions that ship with the package, and users' recordings."""

import dataclasses
import functools
import itertools
import os
from pathlib import Path

from pytest_hwmatrix._model import needs
from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.codec import FrozenDict, decode
from pytest_hwmatrix._model.errors import InputError, did_you_mean
from pytest_hwmatrix._model.files import parse_document, read_bytes
from pytest_hwmatrix._model.inventory import SCHEMA, Backend, Card, Device, Inventory, Link
from pytest_hwmatrix._vendors.base import Machine
from pytest_hwmatrix._vendors.lookup import vendor_of

_GIB = 1 << 30
_RECORDING = "an inventory from `hwmatrix show --json`"


@functools.cache
def shipped_machines() -> dict[str, Inventory]:
    return {
        name: build_machine(backend, machine)
        for backend in BACKENDS
        for name, machine in vendor_of(backend).machines.items()
    }


def load_machine(name_or_path: str, folder: Path) -> Inventory:
    """As evidence, the result is always `planned`."""
    path = folder / os.path.expanduser(name_or_path)
    if name_or_path.lower() in shipped_machines() and not os.path.isfile(path):
        return shipped_machines()[name_or_path.lower()]
    if not os.path.exists(path):
        raise InputError(
            f"--hw-plan={name_or_path} is neither a file nor a shipped machine; "
            f"{did_you_mean(name_or_path, list(shipped_machines()))} `hwmatrix machines` lists them."
        )
    document = parse_document(read_bytes(path), path, _RECORDING, SCHEMA)
    try:
        inventory = decode(Inventory, document)
        for name, backend in inventory.backends.items():
            if backend.status == "available" and not backend.devices:
                raise InputError(f"backends.{name} is available, but lists no devices")
    except InputError as error:
        raise InputError(f"{path} is not {_RECORDING}: {error}.") from None
    return dataclasses.replace(inventory, evidence="planned", description=inventory.description or f"from {path.name}")


def _dtypes(backend: str, machine: Machine) -> FrozenDict[str]:
    """What is not known for certain is left out, and so is unknown."""

    def level(name: str) -> str:
        # Every described accelerator's runtime says that it has bfloat16. The host could be any processor.
        return vendor_of(backend).support(name, machine.arch, lambda: (name == "bfloat16" and backend != "cpu") or None)

    known = [name for name in needs.DTYPES if name not in needs.FLOAT8 or name in machine.float8]
    return FrozenDict({name: level(name) for name in known} | dict.fromkeys(machine.lacks, needs.UNSUPPORTED))


def build_machine(backend: str, machine: Machine) -> Inventory:
    spec, vendor = spec_of(backend), vendor_of(backend)
    memory = int(machine.memory_gib * _GIB)
    pairs = list(itertools.combinations(range(machine.cards), 2))
    backends = {
        name: Backend(
            status="absent", reason=f"this machine has no {other.hardware}", device_string=other.device_string
        )
        for name, other in BACKENDS.items()
    }
    host = Device(index=0, name="CPU", dtypes=_dtypes("cpu", Machine("", float8=needs.FLOAT8)))
    backends["cpu"] = Backend(status="available", device_string="cpu", devices=(host,), collective="gloo")
    if machine.cards:
        computes_in = _dtypes(backend, machine)
        device = Device(index=0, name=machine.model, memory_bytes=memory, arch=machine.arch, dtypes=computes_in)
        backends[spec.name] = Backend(
            status="available",
            device_string=spec.device_string,
            devices=tuple(
                dataclasses.replace(device, index=index, card=index if spec.vendor else None)
                for index in range(machine.cards)
            ),
            collective=spec.collective,
            peers=tuple(pair for pair in pairs if machine.peer_access or machine.links(*pair)),
        )
    card = Card(vendor=spec.vendor or "", name=machine.model, memory_bytes=memory, arch=machine.arch)
    return Inventory(
        evidence="planned",
        description=f"{machine.summary} (constructed from published facts, not recorded)",
        platform=spec.platform,
        backends=FrozenDict(backends),
        cards=(card,) * machine.cards if spec.vendor else (),
        links=tuple(_link(vendor.link_kinds, machine, pair) for pair in pairs),
        versions=FrozenDict({"torch": "2.13.0", **vendor.versions}),
        torch_build=spec.build or "CPU",
    )


def _link(kinds: tuple[str, str], machine: Machine, pair: tuple[int, int]) -> Link:
    count = machine.links(*pair)
    fast, slow = kinds
    return Link(cards=pair, kind=fast if count else slow, count=count or None, switched=machine.switched)
