"""Which masks count, and which devices they leave."""

import pytest

from inventories import real, with_backend
from pytest_hwmatrix._doctor.checks import run_checks
from pytest_hwmatrix._doctor.model import Observations
from pytest_hwmatrix._lease import card_key
from pytest_hwmatrix._vendors.lookup import vendor_of

HIP, CUDA, ROCR = (f"{name}_VISIBLE_DEVICES" for name in ("HIP", "CUDA", "ROCR"))


@pytest.mark.parametrize(
    ("backend", "variables", "left"),
    [
        ("rocm", {ROCR: "4,5,6", HIP: "2,0"}, [6, 4]),
        ("rocm", {ROCR: "4,5", CUDA: "1"}, [5]),
        ("rocm", {ROCR: "4,5", HIP: "2"}, []),
        ("rocm", {HIP: "1", CUDA: ""}, [1]),
        ("rocm", {HIP: "0,0,1"}, [0, 1]),
        ("rocm", {ROCR: "0,0,1"}, [0]),
        ("rocm", {ROCR: "3,GPU-ab", HIP: "1"}, ["GPU-ab"]),
        ("mlu", {"MLU_VISIBLE_DEVICES": "3", CUDA: "-1"}, [3]),
        ("mlu", {CUDA: "1,1"}, []),
        ("npu", {"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, []),
        ("hpu", {"HABANA_VISIBLE_MODULES": "4,5", "HLS_MODULE_ID": "5"}, [5]),
        ("neuron", {"NEURON_RT_VISIBLE_CORES": "8-10", "NEURON_RT_NUM_CORES": "1"}, [8, 9, 10]),
        ("neuron", {"NEURON_RT_NUM_CORES": "0"}, list(range(8))),
        ("xpu", {"ZE_AFFINITY_MASK": "0.0,0.1"}, ["0.0", "0.1"]),
    ],
)
def test_what_is_left_of_eight_cards(backend, variables, left):
    assert list(vendor_of(backend).left_by_masks(variables, 8)) == left


def test_the_doctor_and_the_leases_follow_both_of_amds_layers():
    inventory = real("mi300x8", masks={ROCR: "4,5,6", HIP: "2,7", CUDA: ""})
    inventory = with_backend(inventory, "rocm", devices=inventory.backend("rocm").devices[:1])
    findings = run_checks(Observations(inventory=inventory, pci_cards=inventory.cards))
    assert CUDA not in findings["visibility.mask"].found
    assert "ends at entry 2" in findings["visibility.mask"].found
    assert card_key(inventory, "rocm", inventory.backend("rocm").devices[0]) == "rocm:6"
