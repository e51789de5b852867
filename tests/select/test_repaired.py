"""On a broken backend, a test is an error unless working cards would have skipped it too."""

import dataclasses

import pytest

from inventories import broken, real, with_cards
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._select.verdict import Matrix, judge

T4 = broken(real("t4"), "cuda")
H100 = broken(real("h100x8"), "cuda")
ONE_OF_EIGHT = with_cards(H100, range(1, 8), source="pci")


def masked(value):
    return dataclasses.replace(H100, masks={"CUDA_VISIBLE_DEVICES": value})


#: name: (machine, needs, options, the verdict's category)
CASES = {
    "one card for one": (T4, Needs(), {}, "broken"),
    "one card for eight": (T4, Needs(min_gpus=8), {}, "insufficient"),
    "one card for NVLink": (T4, Needs(nvlink=2), {}, "insufficient"),
    "one card for two ranks": (T4, Needs(world_size=2), {}, "insufficient"),
    "two ranks that may share it": (T4, Needs(world_size=2), {"ranks_per_device": 2}, "broken"),
    "a second device": (T4, Needs(), {"only": 1}, "insufficient"),
    "too little memory": (T4, Needs(memory_bytes=40 * 10**9), {}, "insufficient"),
    "unknown memory": (with_cards(T4, [0], memory_bytes=None), Needs(memory_bytes=40 * 10**9), {}, "broken"),
    "another architecture": (T4, Needs(arch=(("cuda", ">=8.0"),)), {}, "insufficient"),
    "an unknown architecture": (with_cards(T4, [0], arch=None), Needs(arch=(("cuda", ">=8.0"),)), {}, "broken"),
    "an unknown count": (dataclasses.replace(T4, cards=()), Needs(min_gpus=8), {}, "broken"),
    "MIG": (with_cards(T4, [0], mig=True), Needs(min_gpus=2), {}, "broken"),
    "a container with one of eight": (ONE_OF_EIGHT, Needs(min_gpus=2), {}, "insufficient"),
    "that, and a lost card": (with_cards(ONE_OF_EIGHT, [1], problem="lost"), Needs(min_gpus=2), {}, "broken"),
    "only the bus shows them": (with_cards(H100, range(8), source="pci"), Needs(min_gpus=8), {}, "broken"),
    "a mask leaves one": (masked("3"), Needs(min_gpus=2), {}, "insufficient"),
    "a mask leaves none": (masked("0,0"), Needs(min_gpus=2), {}, "broken"),
}


@pytest.mark.parametrize(("machine", "needs", "options", "category"), CASES.values(), ids=CASES)
def test_verdicts(machine, needs, options, category):
    assert judge(needs, "cuda", machine, **options).category == category


@pytest.mark.parametrize(
    ("needs", "skips_broken", "backend"),
    [
        (Needs(), False, "cuda"),
        (Needs(), True, "cpu"),
        (Needs(backends=("cuda", "cpu")), True, "cpu"),
        (Needs(accelerator=True), True, "cuda"),
    ],
)
def test_a_test_that_runs_once_takes_the_cpu_only_if_broken_hardware_is_accepted(needs, skips_broken, backend):
    assert Matrix(T4, skips_broken=skips_broken).judge(needs, None).backend == backend
