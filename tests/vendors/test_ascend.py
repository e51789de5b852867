"""Huawei's Ascend, against stand-ins that follow torch-npu and DCMI."""

import shutil
import subprocess
import sys

import pytest

from harness import REPOSITORY, needs

QUEUE = """
import pytest, torch
pytestmark = pytest.mark.requires_backend("npu")

def total(device, value): return torch.full((2,), value).to(device).sum().item()

def test_1_right(hw_device): assert total(hw_device, 1.0) == 2
def test_2_raises(hw_device): torch.npu.launch_a_bad_operator(); total(hw_device, 1.0)
def test_3_right(hw_device): assert total(hw_device, 3.0) == 6
def test_4_catches(hw_device):
    torch.npu.launch_a_bad_operator()
    with pytest.raises(RuntimeError): torch.npu.synchronize()
def test_5_right(hw_device): assert total(hw_device, 5.0) == 10
"""
RANKS = """
import os, pytest, torch
pytestmark = [pytest.mark.requires_backend("npu"), pytest.mark.hw_distributed(2, fresh=True)]

def reduce(device): torch.distributed.all_reduce(torch.ones(1).to(device))

def test_1_orderly(hw_rank): reduce(hw_rank.device)
def test_2_orderly(hw_rank): reduce(hw_rank.device)
def test_3_killed(hw_rank): reduce(hw_rank.device); os._exit(3)
def test_4_after_a_kill(hw_rank): reduce(hw_rank.device)
"""


@needs("torch")
def test_a_queue_that_has_failed_is_noticed_though_it_raises_no_more(project, one_npu):
    run = project.on(one_npu).write("test_it.py", QUEUE).pytest(TASK_QUEUE_ENABLE="2")
    assert list(run.outcomes.values()) == ["passed", "failed", "passed", "error", "passed"], run
    assert "npu gives wrong results after this test" in run.cases["test_4_catches[npu]"].message


@needs("torch")
def test_ranks_close_their_library_and_start_again_after_a_kill(project, machine):
    project.on(machine.vendor("npu", lingers=True)).write("test_it.py", RANKS)
    assert project.pytest("-k", "orderly", "--hw-smoke", "--hw-backends=npu").status == 0
    assert not [*machine.folder.glob("hccp-*"), *machine.folder.glob("EJ0001")]
    run = project.pytest("-k", "kill")
    assert list(run.outcomes.values()) == ["failed", "passed"], run
    assert (machine.folder / "EJ0001").exists()


@needs("torch")
def test_the_smoke_test_starts_again_after_a_kill(project, machine):
    (machine.folder / "hccp-1").touch()
    run = project.on(machine.vendor("npu", lingers=True)).hwmatrix("smoke", "--backend=npu")
    assert run.status == 0, run
    assert (machine.folder / "EJ0001").exists(), run


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_links_come_from_dcmi_where_it_answers(project, machine):
    source = REPOSITORY / "tests/standins/dcmi.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libdcmi.so", "-o", machine.folder / "libdcmi.so", source], check=True
    )
    machine.cards("npu", 4, addresses=[f"0000:c{number}:00.0" for number in range(4, 8)])
    machine.without_torch()
    project.on(machine).environment["LD_LIBRARY_PATH"] = str(machine.folder)

    def kinds(**variables):
        found = project.hwmatrix("show", "--json", "--refresh", **variables).json
        assert len(found["cards"]) == 4
        assert list((machine.folder / "cache").glob("*.json"))
        return [link["path"] or link["kind"] for link in found["links"]]

    assert kinds() == ["hccs", "SYS", "SYS", "SYS", "SYS", "hccs"]
    assert "HCCS joins every pair of cards in [0, 1] and [2, 3]" in project.hwmatrix("doctor").stdout
    assert kinds(STANDIN_DCMI_TOPOLOGY="-8255") == kinds(STANDIN_DCMI_INIT="-8020") == ["unknown"] * 6
