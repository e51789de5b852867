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


@pytest.mark.parametrize("mask", ["", "-1", "0,0", "9", "GPU-ff"])
def test_cards_that_a_mask_hides_are_absent(mask):
    found = cuda(mask=mask)
    assert (found.status, found.reason) == (
        "absent",
        f'4 NVIDIA GPUs are present, but masked by CUDA_VISIBLE_DEVICES="{mask}"',
    )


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


@pytest.mark.parametrize(
    ("driver", "nodes", "mask", "status", "words"),
    [
        ("davinci", {"npu"}, {}, "broken", "torch finds none"),
        ("davinci", {"npu"}, {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, "absent", "masked"),
        ("davinci", set(), {}, "absent", "none was passed to this container"),
        (None, set(), {}, "broken", "the kernel driver is not loaded"),
    ],
)
def test_a_vendor_package_that_counts_no_device(driver, nodes, mask, status, words):
    cards = tuple(Card(vendor="huawei", source="pci", kernel_driver=driver, pci_address=str(n)) for n in range(2))
    readings = Readings(
        pci_cards=cards,
        with_nodes=frozenset(nodes),
        masks=mask,
        versions={"torch": "2"},
        backends={"npu": BackendReading(count=0)},
    )
    found = assemble(readings).backend("npu")
    assert found.status == status
    assert words in found.reason
