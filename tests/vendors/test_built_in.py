"""AMD, Intel and Apple, whose backends are compiled into torch."""

import os
import sys

import pytest

from harness import needs, validate
from inventories import real
from pytest_hwmatrix._lease import card_key
from pytest_hwmatrix._model.codec import decode
from pytest_hwmatrix._model.inventory import Device, Inventory
from pytest_hwmatrix._probe.assemble import assemble
from pytest_hwmatrix._probe.readings import BackendReading, Readings
from pytest_hwmatrix._probe.survey import inventory_for
from pytest_hwmatrix._settings import Settings

NO_MEMORY = "MPS backend out of memory (MPS allocated: 0 bytes). Tried to allocate 256 bytes on private pool."


def show(project, machine, **variables):
    return project.on(machine).hwmatrix("show", "--json", **variables).json


def counts(backend):
    return backend["status"], len(backend["devices"]), len(backend["faulty"])


@needs("torch")
def test_a_ryzens_own_gpu_is_unused_and_cards_without_a_serial_have_a_lease_each(project, machine):
    found = show(project, machine.patch_torch("other_builds", "radeon", archs=["gfx1100", "gfx1100", "gfx1036"]))
    validate(found, "inventory")
    assert counts(found["backends"]["rocm"]) == ("available", 2, 0)
    assert list((machine.folder / "cache").glob("*.json"))
    inventory = decode(Inventory, found)
    keys = [card_key(inventory, "rocm", device) for device in inventory.backend("rocm").devices]
    assert keys == ["rocm 0000:03:00.0", "rocm 0000:04:00.0"]
    assert "cuda:2 is left unused" in project.hwmatrix("show").stdout


@needs("torch")
def test_the_count_is_the_runtimes_and_a_lone_card_has_no_placeholder_uuid(project, machine):
    machine.patch_torch("other_builds", "radeon", archs=["gfx1100"] * 3)
    rocm = show(project, machine, ROCR_VISIBLE_DEVICES="1,2", CUDA_VISIBLE_DEVICES="1")["backends"]["rocm"]
    assert counts(rocm) == ("available", 1, 0)
    assert rocm["devices"][0]["uuid"] is None
    assert rocm["devices"][0]["pci_address"] == "0000:05:00.0"


def rocm_of(*devices):
    reading = BackendReading(count=len(devices), devices={device.index: device for device in devices})
    survey = assemble(Readings(built_in="rocm", torch_archs=("gfx942",), backends={"rocm": reading}))
    return inventory_for(survey, Settings(), {"CI": "true"}).backend("rocm")


@pytest.mark.parametrize(
    ("arch", "kind", "beside_a_card", "faulty"),
    [
        ("gfx1036", "integrated", True, 0),
        ("gfx1036", "integrated", False, 0),
        ("gfx942", "integrated", True, 1),
        ("gfx906", None, True, 1),
    ],
)
def test_only_an_integrated_gpu_without_kernels_is_excused(arch, kind, beside_a_card, faulty):
    cards = [Device(index=1, arch="gfx942")] if beside_a_card else []
    assert len(rocm_of(Device(index=0, arch=arch, kind=kind, problem="failed"), *cards).faulty) == faulty


def test_a_uuid_that_two_devices_share_is_none():
    found = rocm_of(*(Device(index=index, uuid=uuid) for index, uuid in enumerate("aab")))
    assert [device.uuid for device in found.devices] == [None, None, "b"]


@needs("torch")
@pytest.mark.parametrize(("cards", "selector", "usable"), [(2, "level_zero:1", 1), (1, "opencl:cpu", 0)])
def test_devices_that_intels_selector_hides_are_not_faulty(project, machine, cards, selector, usable):
    found = show(project, machine.patch_torch("other_builds", "xpu", cards=cards), ONEAPI_DEVICE_SELECTOR=selector)
    assert counts(found["backends"]["xpu"])[1:] == (usable, 0)


@needs("torch")
@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in sysctl is a shell script")
@pytest.mark.parametrize(
    ("is_virtual", "error", "status"), [(1, NO_MEMORY, "absent"), (0, NO_MEMORY, "broken"), (1, "GPU hang", "broken")]
)
def test_a_virtual_macs_gpu_that_can_not_allocate_is_absent(project, machine, is_virtual, error, status):
    sysctl = machine.folder / "sysctl"
    sysctl.write_text(f'#!/bin/sh\n[ "$*" = "-n kern.hv_vmm_present" ] && echo {is_virtual}\n')
    sysctl.chmod(0o755)
    path = f"{machine.folder}{os.pathsep}{os.environ['PATH']}"
    mps = show(project, machine.patch_torch("other_builds", "mps", error=error), PATH=path)["backends"]["mps"]
    assert mps["status"] == status
    assert ("virtual machine" in mps["reason"]) == (status == "absent")


@needs("torch")
def test_plans_and_the_probe_agree_on_dtypes(project, machine):
    found = show(project, machine.patch_torch("other_builds", "mps"))["backends"]
    assert found["mps"]["collective"] is None
    assert found["mps"]["devices"][0]["name"] == "Apple M2"
    # Which narrow types a CPU has in hardware depends on the CPU, and the stand-in has the CPU's float8 casts.
    for name, left_out in (("cpu", ("float16", "bfloat16")), ("mps", ("float8",))):
        probed, planned = found[name]["devices"][0]["dtypes"], real("apple-m2").backend(name).devices[0].dtypes
        assert {
            dtype for dtype in planned if planned[dtype] != probed[dtype] and not dtype.startswith(left_out)
        } == set()
