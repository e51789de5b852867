"""Checks that devices of a cached inventory still work, in a child, before a test uses them."""

import dataclasses
import time
from collections.abc import Mapping, Sequence

from pytest_hwmatrix._model.codec import FrozenDict, decode
from pytest_hwmatrix._model.inventory import Device, Inventory, why_unusable
from pytest_hwmatrix._process.child import Child
from pytest_hwmatrix._process.environment import quiet_environment
from pytest_hwmatrix._vendors.lookup import vendor_of


def find_faults(
    inventory: Inventory, backend: str, indices: Sequence[int], environment: Mapping[str, str], timeout: float
) -> dict[int, str]:
    """Check these devices, and return the problem of each faulty one. A busy device has none.

    If the runtime itself fails, all the backend's devices are faulty.
    """
    vendor = vendor_of(backend)
    environment = {**quiet_environment(environment), **vendor.probe_variables}
    faults: dict[int, str] = {}
    unchecked = list(indices)
    while unchecked:
        together = vendor.usable_together(unchecked)
        binding = vendor.binding(inventory, together[0], is_rank=False)
        faults |= _faults_in_one_child(inventory, backend, together, environment | binding, timeout)
        unchecked = [index for index in unchecked if index not in together and index not in faults]
    return faults


def with_faults(inventory: Inventory, backend: str, faults: Mapping[int, str]) -> Inventory:
    """Make the inventory that a new probe would give, now that these devices have these problems."""
    before = inventory.backend(backend)
    good = tuple(device for device in before.devices if device.index not in faults)
    failed = [
        dataclasses.replace(device, problem=faults[device.index]) for device in before.devices if device.index in faults
    ]
    after = dataclasses.replace(before, devices=good, faulty=(*before.faulty, *failed))
    if not good:
        after = dataclasses.replace(after, status="broken", reason=why_unusable(after.faulty))
    return dataclasses.replace(inventory, backends=FrozenDict({**inventory.backends, backend: after}))


def _faults_in_one_child(
    inventory: Inventory, backend: str, indices: Sequence[int], environment: Mapping[str, str], timeout: float
) -> dict[int, str]:
    """Check devices that one process can use together. If that dies on one, another child checks the rest."""
    cached = inventory.backend(backend)
    count = len(cached.devices) + len(cached.unused)
    job = {
        "loader": cached.loader,
        "backend": backend,
        "indices": list(indices),
        "count": len(vendor_of(backend).usable_together(range(count))),
    }
    every_index = [device.index for device in cached.devices]
    faults: dict[int, str] = {}
    # These devices are to blame if the child dies or hangs now.
    suspects = every_index
    child = Child("pytest_hwmatrix._probe.read_torch:check_again", job, environment)
    try:
        for message in child.messages_until(time.monotonic() + timeout):
            if message["event"] == "done":
                return faults
            if message["event"] == "runtime-error":
                return dict.fromkeys(every_index, str(message["error"]))
            if message["event"] == "checking":
                suspects = [message["index"]]
            elif message["event"] == "device":
                device = decode(Device, message["device"])
                if device.problem is not None and not device.busy:
                    faults[device.index] = device.problem
        ending = child.ending_with_stderr() if child.ended else f"gave no answer in {timeout:g} s"
    finally:
        child.stop()
    faults |= dict.fromkeys(suspects, f"its probe {ending}")
    unreached = [index for index in indices if index > suspects[0] and index not in faults]
    if unreached:
        faults |= _faults_in_one_child(inventory, backend, unreached, environment, timeout)
    return faults
