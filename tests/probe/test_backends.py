"""The real probe, in real children, against a stand-in for each vendor."""

import time

import pytest

from harness import needs, variations
from pytest_hwmatrix._model.backends import BACKENDS

pytestmark = needs("torch")


def show(project, machine, **variables):
    run = project.on(machine).hwmatrix("show", "--json", **variables)
    assert run.status == 0, run
    assert run.stderr == "", run
    return run.json


def statuses(inventory):
    return {name: found["status"] for name, found in inventory["backends"].items() if found["status"] != "absent"}


def test_a_plain_machine_has_only_the_cpu(project, machine):
    inventory = show(project, machine)
    assert inventory["schema"] == 1
    assert inventory["evidence"] == "real"
    assert list(inventory["backends"]) == list(BACKENDS)
    assert statuses(inventory) == {"cpu": "available"}
    assert inventory["backends"]["npu"]["reason"] == "torch-npu is not installed"
    assert inventory["backends"]["cpu"]["collective"] == "gloo"
    assert inventory["backends"]["cpu"]["devices"][0]["dtypes"]["float64"] == "native"


@pytest.mark.parametrize(
    ("backend", "name", "memory", "arch", "collective", "float64"),
    [
        ("npu", "Ascend910B2", 64 << 30, "Ascend910B2", "hccl", "unsupported"),
        ("mlu", "mlu card", 64 << 30, "5.0", "cncl", "unsupported"),
        *variations(
            ("hpu", "GAUDI2", 102106132480, "GAUDI2", "hccl", "unsupported"),
            ("musa", "musa card", 64 << 30, "5.0", "mccl", "native"),
            ("neuron", "Trainium2", 24 << 30, None, "neuron", "unsupported"),
            ("tpu", "TPU v6e", 32 << 30, "v6e", "tpu_dist", "native"),
        ),
        ("gcu", "gcu card", 64 << 30, "5.0", None, "native"),
    ],
)
def test_each_vendor_is_read_through_its_own_api(project, machine, backend, name, memory, arch, collective, float64):
    inventory = show(project, machine.vendor(backend, autoload=backend != "mlu"), PYTHONWARNINGS="error")
    # The npu stand-in also makes torch.cuda look available.
    assert statuses(inventory) == {"cpu": "available", backend: "available"}
    found = inventory["backends"][backend]
    assert found["device_string"] == backend
    assert found["collective"] == collective
    assert [
        (each["index"], each["name"], each["memory_bytes"], each["arch"], each["uuid"]) for each in found["devices"]
    ] == [(index, name, memory, arch, None) for index in (0, 1)]
    assert found["devices"][1]["dtypes"]["float64"] == float64


def test_xpu(project, machine):
    (device,) = show(project, machine.patch_torch("other_builds", "xpu"))["backends"]["xpu"]["devices"]
    assert device["arch"] == "13136"
    assert device["uuid"] == "8680-1"
    assert device["dtypes"]["bfloat16"] == "emulated"


def test_a_backend_that_refuses_to_allocate_is_broken(project, machine):
    npu = show(project, machine.vendor("npu", count=1, faults={0: "refuse"}))["backends"]["npu"]
    assert npu["status"] == "broken"
    assert "failed to allocate 256 bytes" in npu["reason"]


def test_bad_cards_leave_the_good_ones_available_and_are_not_cached(project, machine):
    npu = show(project, machine.vendor("npu", count=3, faults={0: "abort", 1: "wrong"}))["backends"]["npu"]
    assert npu["status"] == "available"
    assert [device["index"] for device in npu["devices"]] == [2]
    assert "SIGABRT" in npu["faulty"][0]["problem"]
    assert "came out as 64.0, not " in npu["faulty"][1]["problem"]
    assert not list((machine.folder / "cache").glob("*.json"))


def test_packages_that_raise_abort_or_print_cost_only_their_own_backend(project, machine):
    machine.package("torch_npu", "raise ImportError('libascendcl.so is missing')", autoload=True).cards("npu", 1)
    machine.package("torch_musa", "raise ImportError('libmusa.so is missing')", autoload=True)
    machine.package("torch_mlu", "import os; print('noise', flush=True); os.abort()", autoload=True)
    inventory = show(project, machine.vendor("gcu"))
    assert statuses(inventory) == {"cpu": "available", "npu": "broken", "mlu": "broken", "gcu": "available"}
    assert "libascendcl.so" in inventory["backends"]["npu"]["reason"]
    assert "libmusa.so" in inventory["backends"]["musa"]["reason"]  # absent: there is no sign of its hardware
    assert set(inventory["import_breakers"]) == {"torch_npu", "torch_musa", "torch_mlu"}


def test_a_package_that_hangs_is_broken_within_the_deadline_and_leaves_nothing(project, machine):
    source = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    start = time.monotonic()
    inventory = show(project, machine.package("torch_npu", source, autoload=True), HWMATRIX_PROBE_TIMEOUT="15")
    assert time.monotonic() - start < 120
    assert statuses(inventory) == {"cpu": "available", "npu": "broken"}
    assert "no answer in 15 s" in inventory["backends"]["npu"]["reason"]
    assert not list((machine.folder / "cache").glob("*.json"))
    assert project.survivors(timeout=0) == []


def test_a_torch_that_does_not_import_is_not_read_as_no_gpu(project, machine):
    inventory = show(project, machine.package("torch", "raise OSError('libcudnn.so.9')").cards("cuda", 1))
    assert statuses(inventory) == {"cpu": "broken", "cuda": "broken"}
    assert "libcudnn.so.9" in inventory["backends"]["cuda"]["reason"]


def test_detect_matches_the_command_and_imports_neither_torch_nor_nvml(project):
    project.with_new_interpreters()
    code = (
        "import sys, pytest_hwmatrix as hw; found = hw.detect(); assert isinstance(found, hw.Inventory); "
        "print(*found.present(), {'torch', 'pynvml'} & set(sys.modules))"
    )
    assert project.python("-c", code).stdout == "cpu set()\n"
