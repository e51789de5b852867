"""Hardware that has failed is an error whatever the cache says. So, in CI, is hardware that was never set up."""

import errno

import pytest

from harness import needs, wait_until
from pytest_hwmatrix._process.environment import spare_port
from standins import nvidia

pytestmark = needs("torch")

SUITE = """
import pytest, torch

@pytest.mark.requires_backend("cuda")
def test_falls_back():
    assert torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu").sum() == 1

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cuda"])
def test_adopted(device):
    torch.ones(1, device=device)

def test_bare(hw_device):
    torch.ones(1, device=hw_device)
"""
ON_CUDA = ("test_falls_back", "test_adopted[cuda]", "test_bare[cuda]")
ADOPT = "--hw-device-param=device"


def outcomes(on_cuda):
    return dict.fromkeys(ON_CUDA, on_cuda) | {"test_bare[cpu]": "passed"}


def test_a_cpu_build_beside_a_card_is_green_on_a_laptop_and_red_in_ci(project, machine):
    project.on(machine.nvml(nvidia.pcie(1, name="NVIDIA GeForce RTX 4060"))).write("test_it.py", SUITE)
    at_home = project.pytest(ADOPT)
    assert at_home.status == 0, at_home
    assert at_home.outcomes["test_falls_back"] == "skipped"
    (notice,) = [line for line in at_home.stdout.splitlines() if "RTX 4060" in line]
    assert "this torch is a CPU build" in notice

    in_ci = project.pytest(ADOPT, CI="true")
    assert in_ci.status == 1
    assert in_ci.outcomes == outcomes("error")
    assert "this torch is a CPU build" in in_ci.cases["test_adopted[cuda]"].message
    assert "--hw-backends=cpu " in in_ci.cases["test_bare[cuda]"].message
    assert "traceback entries are hidden" not in in_ci.output
    assert project.pytest(ADOPT, "--hw-backends=cpu", CI="true").status == 0
    assert project.pytest(ADOPT, "--hw-expect=cpu", CI="true").status == 0


def test_a_container_that_has_lost_its_cards_is_red_and_a_job_without_cards_is_green(project, machine):
    gpus = nvidia.pcie(1)
    machine.nvml(gpus, init=nvidia.UNKNOWN_ERROR).cuda(gpus, error="No CUDA GPUs are available")
    project.on(machine.refuse(errno.EPERM, "nvidia0", "nvidiactl")).write("test_it.py", SUITE)
    lost = project.pytest(ADOPT)
    assert lost.outcomes == outcomes("error"), lost
    assert "Restart the container" in lost.cases["test_falls_back"].message
    assert "--hw-on-broken=skip" in lost.cases["test_falls_back"].message
    (machine.folder / "nvml.txt").write_text(nvidia.nvml_table([]))
    assert project.pytest(ADOPT, CI="true").status == 0


SKIPPED_ANYWAY = """
import unittest, pytest, pytest_hwmatrix

@pytest.mark.skip(reason="no CUDA")
@pytest.mark.requires_backend("cuda")
def test_skip(): ...

@pytest.mark.min_gpus(8)
def test_eight(): ...

class Plain(unittest.TestCase):
    def test_once(self):
        assert pytest_hwmatrix.current_device() == "cpu"
"""


def test_what_working_cards_would_skip_is_skipped_but_the_run_fails(project, machine):
    project.on(machine.nvml(nvidia.pcie(1))).write("test_it.py", SKIPPED_ANYWAY)
    run = project.pytest("-k", "skip or eight", CI="true")
    assert run.outcomes == {"test_skip": "skipped", "test_eight": "skipped"}
    assert run.status == 1
    assert "the exit status is 1, because skipped tests need cuda" in run.stdout
    accepted = project.pytest("--hw-on-broken=skip", CI="true")
    assert accepted.outcomes["test_once"] == "passed"
    assert accepted.status == 0


def test_cuda_that_stops_starting_is_not_hidden_by_the_cache(project, machine):
    gpus, dead = nvidia.pcie(1), machine.folder / "dead"
    project.on(machine.nvml(gpus).cuda(gpus, dead_if=str(dead))).write("test_it.py", SUITE)
    project.write("test_isolated.py", SUITE.replace("def test_falls_back", "@pytest.mark.hw_isolated\ndef test_apart"))
    assert project.pytest("test_it.py", ADOPT).outcomes == outcomes("passed")
    (cached,) = (machine.folder / "cache").glob("inventory-*.json")
    healthy = cached.read_bytes()
    dead.touch()

    def run_on_the_stale_cache(*arguments):
        cached.write_bytes(healthy)
        run = project.pytest(ADOPT, *arguments)
        assert not cached.exists(), run
        return run

    run = run_on_the_stale_cache("test_it.py", "--hw-report=run.json")
    assert run.status == 1, run
    assert run.outcomes == outcomes("error"), run
    assert "CUDA unknown error" in run.cases["test_falls_back"].message
    assert project.read_json("run.json")["inventory"]["backends"]["cuda"]["status"] == "broken"
    assert run_on_the_stale_cache("test_it.py::test_adopted").outcomes == {"test_adopted[cuda]": "error"}
    assert run_on_the_stale_cache("test_isolated.py::test_apart").outcomes == {"test_apart": "error"}
    assert run_on_the_stale_cache("test_it.py", "--hw-on-broken=skip").outcomes == outcomes("skipped")
    project.write("test_skipped.py", SKIPPED_ANYWAY)
    assert run_on_the_stale_cache("test_skipped.py::test_skip").status == 1
    assert run_on_the_stale_cache("test_skipped.py::Plain", "--hw-on-broken=skip").outcomes == {"test_once": "passed"}
    project.write("test_plain.py", "def test_it(): ...")
    assert run_on_the_stale_cache("test_plain.py", "--hw-default-backend=cuda", "--hw-on-broken=skip").status == 1


HEALTHY = """
import pytest, torch

@pytest.fixture(scope="module")
def hidden_cards():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("subprocess.Popen", None)
        yield

def test_plain(hidden_cards): ...

@pytest.mark.requires_accelerator
def test_hides_the_cards(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

@pytest.mark.requires_accelerator
@pytest.mark.timeout(1)
def test_skips_itself():
    pytest.skip()

@pytest.mark.requires_accelerator
def test_idle(): ...
"""


@needs("pytest_timeout", "xdist")
def test_a_warm_run_checks_a_card_once_and_only_if_it_uses_it(project, machine):
    gpus = nvidia.pcie(1)
    project.on(machine.nvml(gpus).cuda(gpus)).write("test_it.py", HEALTHY)
    assert project.hwmatrix("show").status == 0
    contexts = machine.folder / "cards"

    def processes_on_the_card(*arguments):
        for path in contexts.iterdir():
            path.unlink()
        run = project.pytest(*arguments)
        assert run.status == 0, run
        return len(list(contexts.iterdir()))

    assert processes_on_the_card("-k", "plain", "--hw-report=run.json") == 0
    assert processes_on_the_card() == 1
    assert processes_on_the_card("-k", "skips_itself") == 1
    assert processes_on_the_card("-n2") == 1
    project.write("helper.py", "from pytest_hwmatrix import current_device\ndef device(): return current_device()")
    project.write("test_late.py", "import helper, unittest\nclass T(unittest.TestCase):\n def test(_): helper.device()")
    assert processes_on_the_card("test_late.py", "--timeout=1", "-o", "timeout_func_only=true") == 1


def test_a_card_that_has_failed_since_the_last_run_costs_only_the_tests_that_need_it(project, machine):
    source = """
        import pytest

        def test_any(hw_device, hw_inventory):
            assert hw_device in ("cpu", "npu:1")
            assert [device.index for device in hw_inventory.backend("npu").faulty] == [0]

        @pytest.mark.min_gpus(2)
        def test_both(): ...
        """
    project.on(machine.vendor("npu")).write("test_it.py", source)
    assert project.hwmatrix("show").status == 0
    machine.change_vendor("npu", faults={0: "wrong"})
    run = project.pytest()
    assert run.outcomes == {"test_any[cpu]": "passed", "test_any[npu]": "passed", "test_both": "error"}, run
    assert "since an earlier run: npu:0 is faulty" in run.stdout


def test_under_torchrun_a_card_that_has_failed_is_an_error_on_every_rank(project, machine):
    project.on(machine.vendor("npu", count=3))
    project.write("test_it.py", "import pytest\n@pytest.mark.hw_distributed(2)\ndef test_it(): ...")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={spare_port()}"]
    command = [*launch, *project.pytest_command("--hw-backends=npu")]
    assert project.python(*command).status == 0
    machine.change_vendor("npu", count=3, faults={0: "wrong"})
    run = project.python(*command)
    assert "npu:0 is faulty" in run.stdout, run
    assert "1 passed" not in run.stdout


def test_a_runtime_that_no_longer_finds_its_cards_is_an_error_for_a_test_that_would_fall_back(project, machine):
    source = """
        import subprocess, sys, pytest

        @pytest.mark.requires_backend("npu")
        def test_only_starts_a_process():
            subprocess.run([sys.executable, "-c", "pass"], check=True)
        """
    project.on(machine.vendor("npu", count=1)).write("test_it.py", source)
    assert project.hwmatrix("show").status == 0
    machine.change_vendor("npu", count=0)
    run = project.pytest()
    assert run.outcomes == {"test_only_starts_a_process": "error"}, run
    assert "torch now counts 0 devices" in run.output


@pytest.mark.parametrize("mode", [(0, 0), nvidia.EXCLUSIVE], ids=["full", "exclusive"])
def test_a_card_that_another_program_is_using_is_no_fault(project, machine, mode):
    gpus = nvidia.pcie(1, memory=1 << 21, answers={"ComputeMode": mode})
    project.on(machine.nvml(gpus).cuda(gpus)).write("test_it.py", HEALTHY)
    assert project.hwmatrix("show").status == 0
    source = "import torch; x = torch.empty(1 << 21, dtype=torch.uint8, device='cuda'); open('held', 'w'); input()"
    with project.start("-c", source) as other:
        wait_until((project.folder / "held").exists)
        run = project.pytest("-k", "idle")
        other.kill()
    assert run.outcomes == {"test_idle": "passed"}, run


def test_nvlink_that_goes_down_is_an_error(project, machine):
    gpus = nvidia.direct(2, {(0, 1): 4})
    project.on(machine.nvml(gpus).cuda(gpus))
    project.write("test_it.py", "import pytest\n@pytest.mark.requires_nvlink\ndef test_it(): ...")
    assert project.pytest().outcomes == {"test_it": "passed"}
    (machine.folder / "nvml.txt").write_text(nvidia.nvml_table(nvidia.pcie(2)))
    run = project.pytest()
    assert run.outcomes == {"test_it": "error"}, run
    assert "are down now" in run.output, run


def test_only_a_refusal_of_a_dtype_is_a_skip(project, machine):
    gpus, faults = nvidia.pcie(4), ["no kernel image", "wrong", "out of memory", "refusal"]
    project.on(machine.nvml(gpus).cuda(gpus, bfloat16_faults=faults))
    found = project.hwmatrix("show", "--json").json["backends"]["cuda"]
    assert [(device["index"], device["busy"]) for device in found["faulty"]] == [(0, False), (1, False), (2, True)]
    assert [device["dtypes"]["bfloat16"] for device in found["devices"]] == ["unsupported"]
    assert list((machine.folder / "cache").glob("inventory-*")) == []


@needs("xdist")
def test_workers_with_masks_of_their_own_each_detect_their_cards(project, machine):
    gpus = nvidia.pcie(2)
    gpus[1].name = "Tesla T4"
    source = """
        import os, torch
        def test_it(hw_device, hw_inventory):
            assert [each.name for each in hw_inventory.backends["cuda"].devices] == [torch.cuda.get_device_name()]
        """
    project.on(machine.nvml(gpus).cuda(gpus)).write("test_it.py", source)
    workers = [f"--tx=popen//env:CUDA_VISIBLE_DEVICES={card}" for card in range(2)]
    run = project.pytest("--dist=each", *workers, "--hw-backends=cuda", "--hw-report=run.json")
    assert run.status == 0, run
    assert "2 passed" in run.stdout, run
