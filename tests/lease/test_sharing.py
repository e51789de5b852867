"""Devices under xdist, and between two runs."""

import itertools

import pytest

from harness import finish, needs, wait_until
from standins import nvidia

pytestmark = needs("torch", "xdist")

SUITE = """
import os, time, pytest, torch
pytestmark = pytest.mark.requires_accelerator

def occupy(kind, devices):
    start = time.time()
    time.sleep(0.15)
    cards = ",".join(torch.npu.physical[torch.device(device).index] for device in devices)
    with open("log", "a") as log:
        print(kind, os.environ["PYTEST_XDIST_WORKER"], cards, start, time.time(), file=log)

@pytest.mark.parametrize("n", range(18))
def test_single(hw_device, n):
    assert str(torch.ones(1).to("npu").device) == hw_device
    occupy("single", [hw_device])

@pytest.mark.min_gpus(2)
@pytest.mark.parametrize("n", range(3))
def test_pair(hw_devices, n): occupy("alone", hw_devices)

@pytest.mark.min_gpus(2)
def test_untold(): occupy("alone", [f"npu:{index}" for index in range(torch.npu.device_count())])

@pytest.mark.hw_exclusive
def test_exclusive(hw_device): occupy("alone", [hw_device])

@pytest.mark.hw_distributed(2)
@pytest.mark.parametrize("n", range(2))
def test_ranks(hw_rank, n): occupy("alone", [hw_rank.device])
"""


@pytest.mark.parametrize(
    ("mask", "options"),
    [("0,2,3", []), pytest.param("2,3", ["--hw-tests-per-device=1"], marks=pytest.mark.variation)],
    ids=["a card each", "more workers than cards"],
)
def test_workers_use_every_card_in_the_mask_and_never_collide(project, machine, mask, options):
    project.on(machine.vendor("npu", count=4, mask="ASCEND_RT_VISIBLE_DEVICES")).write("test_it.py", SUITE)
    run = project.pytest("-n3", *options, ASCEND_RT_VISIBLE_DEVICES=mask)
    assert list(run.outcomes.values()) == ["passed"] * 25, run
    log = [
        (kind, worker, set(cards.split(",")), float(start), float(end))
        for kind, worker, cards, start, end in map(str.split, project.read("log").splitlines())
    ]
    homes = {(worker, *cards) for kind, worker, cards, _, _ in log if kind == "single"}
    assert len(homes) == 3
    assert {card for _, card in homes} == set(mask.split(","))
    for one, other in itertools.combinations(log, 2):
        if one[2] & other[2] and (options or "alone" in (one[0], other[0])):
            assert one[4] <= other[3] or other[4] <= one[3], (one, other)


def test_amd_workers_get_a_card_each_and_no_second_mask(project, machine):
    project.on(machine.cuda(nvidia.pcie(4), hip="7.0")).write(
        "test_it.py",
        """
        import os, pytest, torch
        @pytest.mark.requires_backend("rocm")
        def test_it(hw_device):
            assert [name for name in os.environ if "VISIBLE" in name] == ["ROCR_VISIBLE_DEVICES"]
            index = int(os.environ["PYTEST_XDIST_WORKER"][2:])
            assert torch.cuda.is_initialized() == (index != 0)
            assert (hw_device, torch.cuda.current_device()) == (f"cuda:{index}", index)
        """,
    )
    run = project.pytest("-n2", "--dist=each", ROCR_VISIBLE_DEVICES="2,3")
    assert list(run.outcomes.values()) == ["passed"] * 2, run


def test_a_second_run_is_told_who_holds_the_card(project, one_npu):
    project.on(one_npu).write(
        "test_it.py",
        """
        import time, pytest
        @pytest.mark.hw_exclusive
        def test_holds():
            open("holding", "w").close()
            time.sleep(600)
        @pytest.mark.requires_accelerator
        def test_waits(): ...
        """,
    )
    holder = project.start(*project.pytest_command("-k", "holds"))
    wait_until((project.folder / "holding").exists)
    run = project.pytest("-k", "waits", "--hw-lock-timeout=1")
    holder.kill()
    finish(holder)
    assert run.outcomes == {"test_waits": "error"}
    assert f"test_waits waits for pid {holder.pid} (user " in run.stderr
    assert project.pytest("-k", "waits", "--hw-lock-timeout=1").status == 0


@needs("pytest_timeout")
def test_waiting_for_a_card_does_not_use_up_a_tests_time(project, one_npu):
    project.on(one_npu).write(
        "test_it.py",
        """
        import time, pytest
        @pytest.mark.hw_exclusive
        @pytest.mark.timeout(3)
        def test_it(): time.sleep(2)
        """,
    )
    run = project.pytest("-n3", "--dist=each")
    assert list(run.outcomes.values()) == ["passed"] * 3, run


def test_a_test_that_a_hook_skips_does_not_wait_for_its_card(project, one_npu):
    project.on(one_npu).write(
        "conftest.py",
        "import pytest\ndef pytest_runtest_setup(item): item.name == 'test_holds' or pytest.skip('not today')",
    ).write(
        "test_it.py",
        """
        import time, pytest
        pytestmark = pytest.mark.hw_exclusive
        def test_holds():
            open("holding", "w").close()
            time.sleep(600)
        def test_skipped(): ...
        """,
    )
    holder = project.start(*project.pytest_command("-k", "holds"))
    wait_until((project.folder / "holding").exists)
    run = project.pytest("-k", "skipped", "--hw-lock-timeout=1")
    holder.kill()
    finish(holder)
    assert run.outcomes == {"test_skipped": "skipped"}, run
