"""Absent, broken or available, as a pure function of readings."""

import pytest

from pytest_hwmatrix._model.inventory import Card, Device, Source
from pytest_hwmatrix._probe.assemble import assemble
from pytest_hwmatrix._probe.readings import BackendReading, ManagedCard, ManagementReading, Readings


def cuda(listed=4, counted=(), mask=None, state="ok", error=None, lost=(), mig=False):
    cards = tuple(
        ManagedCard(
            card=Card(vendor="nvidia", source="nvml", uuid=f"GPU-{n}a", mig=mig, problem="lost" if n in lost else None)
        )
        for n in range(listed)
    )
    devices = {index: Device(index=index, uuid=f"{card}a") for index, card in enumerate(counted)}
    readings = Readings(
        built_in="cuda",
        versions={"torch": "2.13.0"},
        masks={} if mask is None else {"CUDA_VISIBLE_DEVICES": mask},
        management={"nvml": ManagementReading(source=Source(state=state, detail=state), cards=cards)},
        backends={"cuda": BackendReading(count=len(devices), devices=devices, error=error)},
    )
    return assemble(readings).backend("cuda")


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles"])
def test_cards_that_a_mask_hides_are_absent(mask):
    found = cuda(mask=mask)
    assert (found.status, found.reason) == (
        "absent",
        f'4 NVIDIA GPUs are present, but masked by CUDA_VISIBLE_DEVICES="{mask}"',
    )


@pytest.mark.parametrize("mask", ["4,5", "0,0", "all", "GPU-ff"])
def test_a_mask_that_names_no_card_is_a_fault(mask):
    found = cuda(mask=mask)
    assert (found.status, "selects none of them" in found.reason) == ("broken", True)


@pytest.mark.parametrize("mask", ["2,3", "GPU-2,GPU-3a"])
def test_only_visible_cards_count(mask):
    found = cuda(counted=(2, 3), mask=mask)
    assert ([device.card for device in found.devices], found.faulty) == ([2, 3], ())


def test_a_mig_slice_is_one_device_and_no_card_is_missed():
    found = cuda(counted=("slice",), mask="MIG-1234", mig=True)
    assert (found.status, len(found.devices), found.faulty) == ("available", 1, ())


def test_cards_without_a_working_runtime_are_broken():
    found = cuda(error="Error 802: system not yet initialized")
    assert found.status == "broken"
    assert "4 NVIDIA GPUs are present, but CUDA does not start: Error 802" in found.reason


@pytest.mark.parametrize(
    ("state", "status"), [("mismatch", "broken"), ("failed", "broken"), ("missing", "absent"), ("no-driver", "absent")]
)
def test_without_cards_the_state_of_nvml_decides(state, status):
    assert cuda(listed=0, state=state).status == status


@pytest.mark.parametrize("lost", [(), (2,)])
def test_a_card_that_torch_does_not_count_is_faulty(lost):
    found = cuda(counted=(0, 1, 3), lost=lost)
    assert (found.status, [device.card for device in found.faulty]) == ("available", [2])


def on_bus(vendor, count=2, driver="vendor"):
    cards = (Card(vendor=vendor, source="pci", kernel_driver=driver, pci_address=str(n)) for n in range(count))
    return {"pci_cards": tuple(cards)}


def nvml(count, state="ok"):
    cards = (Card(vendor="nvidia", source="nvml", uuid=f"GPU-{n}a", pci_address=str(n)) for n in range(count))
    managed = tuple(ManagedCard(card=card) for card in cards)
    return {"management": {"nvml": ManagementReading(source=Source(state=state), cards=managed)}}


def counts(backend, count=0, **fields):
    devices = {index: Device(index=index, uuid=f"{index}a") for index in range(count)}
    return {"backends": {backend: BackendReading(count=count, devices=devices, **fields)}}


NVIDIA = on_bus("nvidia") | {"nodes": {"cuda": 2}}
ASCEND = on_bus("huawei") | {"nodes": {"npu": 2}}
RADEON = on_bus("amd", 1) | {"nodes": {"rocm": 1}}
RAISES = {"import_error": "OSError: libascendcl.so"}
#: name: (backend, readings, status, words of the reason)
CASES = {
    "a CPU build": ("cuda", NVIDIA | nvml(2), "broken", "CPU build. Install a CUDA build"),
    "no package": ("npu", ASCEND, "broken", "leave npu out of --hw-backends"),
    "no library": ("cuda", NVIDIA | nvml(0, "missing") | counts("cuda"), "broken", "the driver's library is missing"),
    "the driver lists none": ("cuda", NVIDIA | nvml(0) | counts("cuda"), "broken", "the driver lists none"),
    "the package counts none": ("npu", ASCEND | counts("npu"), "broken", "torch finds none"),
    "a bad mask": (
        "npu",
        ASCEND | counts("npu") | {"masks": {"ASCEND_RT_VISIBLE_DEVICES": "5"}},
        "broken",
        "selects none",
    ),
    "no kernel driver": ("npu", on_bus("huawei", driver=None) | counts("npu"), "broken", "driver is not loaded"),
    "a Radeon card": ("rocm", RADEON, "broken", "CPU build"),
    "an import that raises": ("npu", ASCEND | counts("npu", **RAISES), "broken", "libascendcl.so"),
    "that, and no bus to look at": ("npu", counts("npu", **RAISES) | {"has_pci_bus": False}, "broken", "raised"),
    "that, of an unlisted vendor": ("acme", counts("acme", **RAISES), "broken", "raised"),
    "that, and no card": ("npu", counts("npu", **RAISES), "absent", "no Huawei Ascend card was found"),
    "an empty mask": ("cuda", NVIDIA | nvml(2) | {"masks": {"CUDA_VISIBLE_DEVICES": ""}}, "absent", "masked"),
    "a mask of -1": ("cuda", NVIDIA | nvml(2) | {"masks": {"CUDA_VISIBLE_DEVICES": "-1"}}, "absent", "masked"),
    "a processor's graphics": ("rocm", RADEON | {"own_graphics": frozenset({"0"})}, "absent", "CPU build"),
    "not handed over": ("npu", on_bus("huawei") | counts("npu"), "absent", "none was passed to this container"),
    "that, and a CPU build": ("cuda", on_bus("nvidia"), "absent", "CPU build"),
    "device rules": ("cuda", on_bus("nvidia") | counts("cuda") | {"withheld": {"cuda"}}, "absent", "device rules"),
    "another accelerator": ("rocm", RADEON | counts("cuda", 1) | {"built_in": "cuda"}, "absent", "CUDA build"),
    "no torch": ("cuda", NVIDIA | nvml(2) | {"torch_installed": False}, "absent", "torch is not installed"),
}


def inventory_of(readings):
    return assemble(Readings(versions={"torch": "2.13.0"}, **readings))


@pytest.mark.parametrize(("backend", "readings", "status", "words"), CASES.values(), ids=CASES)
def test_what_this_process_was_given_and_can_not_use_is_broken(backend, readings, status, words):
    found = inventory_of(readings).backend(backend)
    assert (found.status, words in found.reason) == (status, True), found.reason


@pytest.mark.parametrize(("nodes", "faulty"), [(2, 1), (1, 0)])
def test_a_card_that_has_a_node_and_that_the_driver_does_not_list_is_faulty(nodes, faulty):
    found = inventory_of(NVIDIA | nvml(1) | counts("cuda", 1) | {"nodes": {"cuda": nodes}}).backend("cuda")
    assert (len(found.devices), len(found.faulty)) == (1, faulty)
