"""AMD's real amdsmi packages against the stand-in library, for each release that amdsmi_releases.py has installed."""

import ctypes.util
import shutil

import pytest

from harness import needs
from standins import amd, amdsmi_releases, nvidia

pytestmark = pytest.mark.skipif(
    not amdsmi_releases.installed() or shutil.which("cc") is None,
    reason="needs Linux, a C compiler and `python tests/standins/amdsmi_releases.py 6.4.4`",
)


@pytest.fixture(scope="module", params=amdsmi_releases.installed())
def release(request):
    return request.param


@pytest.fixture(scope="module")
def rocm(release, tmp_path_factory):
    return amd.build_rocm(release, tmp_path_factory.mktemp("rocm"))


@pytest.fixture
def physical(project, machine, release, rocm):
    """The driver's view alone. Hiding torch saves its import."""

    def show(gpus=(), rocm=rocm, **options):
        amd.install(machine, release, rocm, gpus, **options)
        machine.without_torch()
        run = project.on(machine).hwmatrix("show", "--json")
        assert run.status == 0, run
        assert run.stderr == "", run
        return run.json

    return show


def links_of(inventory):
    return {tuple(link["cards"]): link["kind"] for link in inventory["links"]}


def is_cached(machine):
    return any((machine.folder / "cache").glob("inventory-*.json"))


def test_cards_are_described_and_xgmi_is_told_from_pcie(physical):
    gpus = amd.in_hives(1, 0, 1)
    gpus[2].address = "0001:df:1f.0"
    inventory = physical(gpus)
    assert links_of(inventory) == {(0, 1): "pcie", (0, 2): "xgmi", (1, 2): "pcie"}
    assert [(card["source"], card["name"], card["uuid"], card["pci_address"]) for card in inventory["cards"]] == [
        ("amdsmi", "AMD Instinct MI300X", f"a1ff74a1-0000-1000-80b2-c3d4e5f6070{at}", gpu.address)
        for at, gpu in enumerate(gpus)
    ]


def test_placeholders_and_refusals_are_unknown(physical):
    gpus = amd.in_hives(1, 1, 1)
    gpus[0].serial, gpus[1].serial = amd.NO_SERIALS
    gpus[0].name, gpus[2].status = "", amd.DRM_ERROR
    inventory = physical(gpus)
    assert [(card["name"], card["uuid"]) for card in inventory["cards"]] == [
        ("AMD GPU [1002:74a1]", None),  # by the bus
        ("AMD Instinct MI300X", None),
        ("AMD GPU [1002:74a1]", None),
    ]
    assert links_of(inventory) == {(0, 1): "xgmi", (0, 2): "unknown", (1, 2): "unknown"}


@pytest.mark.parametrize(
    ("init", "state"), [(0, "ok"), (amd.DRIVER_NOT_LOADED, "no-driver"), (amd.NOT_INITIALISED, "no-driver")]
)
def test_a_machine_without_cards_is_cached(physical, machine, init, state):
    inventory = physical(init=init)
    assert inventory["sources"]["amdsmi"]["state"] == state
    assert inventory["cards"] == []
    assert is_cached(machine)


def test_the_package_without_its_library_is_missing_and_cached(physical, machine, tmp_path):
    if ctypes.util.find_library("amd_smi"):
        pytest.skip("this machine has the real library")
    assert physical(rocm=tmp_path)["sources"]["amdsmi"]["state"] == "missing"
    assert is_cached(machine)


def test_a_library_of_another_release_is_a_mismatch(physical, release, tmp_path):
    inventory = physical(amd.in_hives(0), amd.build_rocm(release, tmp_path, lacking=["amdsmi_get_fw_info"]))
    assert inventory["sources"]["amdsmi"]["state"] == "mismatch"
    assert "undefined symbol: amdsmi_get_fw_info" in inventory["sources"]["amdsmi"]["detail"]


def test_when_amdsmi_does_not_start_the_bus_still_shows_the_cards(physical, machine):
    inventory = physical(amd.in_hives(1, 1), init=amd.NO_PERMISSION)
    assert inventory["sources"]["amdsmi"]["state"] == "failed"
    assert not is_cached(machine)
    assert "AMDSMI_STATUS_NO_PERM" in inventory["sources"]["amdsmi"]["detail"]
    assert [card["source"] for card in inventory["cards"]] == ["pci", "pci"]


@pytest.mark.parametrize(
    ("said", "driver"),
    [("6.12.12", "6.12.12"), ("Linux version 6.8.0-60-generic (buildd@lcy02-amd64-054)", None)],
    ids=["dkms", "in-the-kernel"],
)
def test_the_drivers_version(project, machine, release, rocm, said, driver):
    """An inventory has it only beside a ROCm build of torch, which would take far longer to stand in for."""
    project.on(amd.install(machine, release, rocm, amd.in_hives(0), driver=said))
    run = project.python("-c", "from pytest_hwmatrix._probe.read_amdsmi import read; print(read().driver)")
    assert run.stdout == f"{driver}\n", run


@needs("torch")
def test_a_rocm_build_is_not_cuda_and_its_links_come_from_amdsmi(project, machine, release, rocm):
    machine.cuda(nvidia.pcie(2, name="MI300X", arch="9.0")[::-1], hip=release)
    run = project.on(amd.install(machine, release, rocm, amd.in_hives(1, 1))).hwmatrix("show", "--json")
    assert run.status == 0, run
    assert run.stderr == "", run
    found = {name: backend for name, backend in run.json["backends"].items() if backend["status"] != "absent"}
    assert {name: backend["status"] for name, backend in found.items()} == {"cpu": "available", "rocm": "available"}
    assert found["rocm"]["device_string"] == "cuda"
    assert run.json["versions"]["driver"] == "6.12.12"
    assert [(device["arch"], device["card"]) for device in found["rocm"]["devices"]] == [("gfx942", 1), ("gfx942", 0)]
    assert links_of(run.json) == {(0, 1): "xgmi"}
