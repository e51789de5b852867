"""torch's real CUDA build, and so the real CUDA runtime, on a machine without a driver: `tox -e cuda-build`."""

import ctypes.util
import importlib.util

import pytest

from pytest_hwmatrix._simulate.installed_torch import torch_build
from standins import nvidia

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("torch") and torch_build().get("cuda")) or bool(ctypes.util.find_library("cuda")),
    reason="needs a CUDA build of torch, and no NVIDIA driver",
)
SUITE = """
    import pytest, torch, torch.distributed as dist

    def test_anywhere(hw_device):
        assert torch.ones(2, device=hw_device).sum() == 2

    @pytest.mark.requires_backend("cuda")
    def test_on_cuda(): ...

    @pytest.mark.requires_backend("cpu")
    @pytest.mark.hw_distributed(2)
    def test_on_ranks(hw_rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(dist.get_rank())])).backward()
        assert model.module.weight.grad.item() == 0.5
        dist.barrier()
    """


@pytest.fixture
def machine(new_machine):
    return new_machine(torch_as_installed=True)


def show(project, **variables):
    run = project.hwmatrix("show", "--json", **variables)
    assert run.status == 0, run
    assert run.stderr == "", run
    return run.json


def alarms(run):
    return {check["id"]: check for check in run.json["checks"] if check["status"] in ("warning", "failed")}


def is_cached(machine):
    return any((machine.folder / "cache").glob("inventory-*.json"))


@pytest.mark.parametrize("masks", [{}, {"CUDA_VISIBLE_DEVICES": "0,1"}], ids=["unmasked", "masked"])
def test_without_cards_cuda_is_absent(project, machine, masks):
    inventory = show(project.on(machine), **masks)
    cuda = inventory["backends"]["cuda"]
    assert cuda["status"] == "absent"
    assert cuda["reason"] == "no NVIDIA GPU was found"
    assert cuda["collective"] == "nccl"
    assert inventory["backends"]["rocm"]["reason"] == "this torch is a CUDA build"
    assert inventory["versions"]["cuda"] == torch_build()["cuda"]
    assert inventory["versions"]["nccl"].startswith("2.")
    assert is_cached(machine)


def test_the_builds_architectures_are_known_without_a_card(project, machine):
    assert "sm_90" in show(project.on(machine))["torch_archs"]


def test_without_cards_the_doctor_finds_nothing_wrong(project, machine):
    run = project.on(machine).hwmatrix("doctor", "--json")
    assert run.status == 0, run
    assert run.stderr == "", run
    assert alarms(run) == {}, run


def test_the_smoke_test_runs_on_the_cpu_and_not_on_cuda(project, machine):
    (on_cpu,) = project.on(machine).hwmatrix("smoke", "--json").json["runs"]
    assert on_cpu["status"] == "passed"
    assert on_cpu["collective"] == "gloo"
    on_cuda = project.hwmatrix("smoke", "--backend=cuda")
    assert on_cuda.status == 1
    assert on_cuda.stdout == "cuda: not run: needs cuda; no NVIDIA GPU was found\n"


def test_without_cards_a_suite_runs_on_the_cpu(project, machine):
    run = project.on(machine).write("test_it.py", SUITE).pytest()
    assert run.outcomes == {"test_anywhere[cpu]": "passed", "test_on_cuda": "skipped", "test_on_ranks[cpu]": "passed"}
    assert run.cases["test_on_cuda"].message == "needs cuda; no NVIDIA GPU was found"
    assert run.status == 0
    assert project.pytest("--hw-expect=cuda").status == 1


@pytest.mark.parametrize(
    ("count", "masks"),
    [(1, {}), (2, {}), (2, {"CUDA_VISIBLE_DEVICES": "1"}), (2, {"CUDA_VISIBLE_DEVICES": nvidia.Gpu(1).uuid})],
    ids=["one", "two", "by-index", "by-uuid"],
)
def test_cards_on_which_the_runtime_can_not_start_are_broken(project, machine, count, masks):
    cuda = show(project.on(machine.nvml(nvidia.pcie(count))), **masks)["backends"]["cuda"]
    assert cuda["status"] == "broken"
    assert cuda["devices"] == []
    assert not is_cached(machine)
    assert "but CUDA does not start: RuntimeError: Found no NVIDIA driver" in cuda["reason"]


@pytest.mark.parametrize("mask", ["", "-1"])
def test_cards_that_are_all_masked_are_absent(project, machine, mask):
    cuda = show(project.on(machine.nvml(nvidia.pcie(2))), CUDA_VISIBLE_DEVICES=mask)["backends"]["cuda"]
    assert cuda["status"] == "absent"
    assert cuda["reason"] == f'2 NVIDIA GPUs are present, but masked by CUDA_VISIBLE_DEVICES="{mask}"'


def test_a_runtime_that_can_not_start_fails_the_doctor_and_only_cudas_tests(project, machine):
    doctor = project.on(machine.nvml(nvidia.pcie(2))).hwmatrix("doctor", "--json")
    assert doctor.status == 1
    assert "Found no NVIDIA driver" in alarms(doctor)["software.backends"]["found"]
    run = project.write("test_it.py", SUITE).pytest()
    assert run.outcomes == {
        "test_anywhere[cpu]": "passed",
        "test_anywhere[cuda]": "error",
        "test_on_cuda": "error",
        "test_on_ranks[cpu]": "passed",
    }, run
    assert "Found no NVIDIA driver" in run.cases["test_on_cuda"].message
