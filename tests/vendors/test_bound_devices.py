"""Gaudi, Neuron and TPU, where a variable decides which device a process gets."""

import pytest

from harness import needs
from inventories import real, with_backend
from pytest_hwmatrix._model.inventory import Device
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._select.verdict import judge

ON_GAUDI = """
import pytest, torch
pytestmark = pytest.mark.requires_backend("hpu")

def module(device): return torch.ones(1).to(device) is not None and torch.hpu.module

def test_here(hw_device): assert module(hw_device) == 4

@pytest.mark.hw_distributed(2)
def test_ranks(hw_rank):
    torch.hpu.set_device(hw_rank.local_rank)
    assert module(hw_rank.device) == (4, 6)[hw_rank.rank]
"""
ON_NEURON = """
import pytest, torch
pytestmark = pytest.mark.requires_backend("neuron")

def check(rank):
    total = torch.ones(1).to(rank.device)
    torch.distributed.all_reduce(total)
    assert (total.item(), rank.device, torch.neuron.cores) == (2, f"neuron:{rank.rank}", [(2, 4)[rank.rank]])

@pytest.mark.hw_distributed(2)
def test_ranks(hw_rank): check(hw_rank)

@pytest.mark.hw_distributed(2, init_group=False)
def test_own_group(hw_rank): torch.distributed.init_process_group("neuron"); check(hw_rank)
"""
ON_TPU = """
import pytest, torch
pytestmark = pytest.mark.requires_backend("tpu")

def test_here(hw_device): assert torch.ones(1).to(hw_device) is not None and torch.tpu.chip == 2

@pytest.mark.hw_distributed([1, 2])
def test_ranks(): ...
"""


@needs("torch")
def test_a_container_with_some_gaudi_cards_uses_those_that_it_has_leased(project, machine):
    project.on(machine.gaudi(modules=[4, 6])).write("test_it.py", ON_GAUDI)
    hpu = project.hwmatrix("show", "--json").json["backends"]["hpu"]
    assert [(each["mask_name"], each["arch"]) for each in hpu["devices"]] == [("4", "GAUDI2"), ("6", "GAUDI2")]
    assert hpu["faulty"] == []
    for name in ("here", "ranks"):
        run = project.pytest("-k", name)
        assert list(run.outcomes.values()) == ["passed"], run


@needs("torch")
def test_neuron_ranks_take_their_leased_cores_and_the_smoke_test_leaves_out_the_ring(project, machine):
    project.on(machine.vendor("neuron", count=5, faults={3: "wrong"})).write("test_it.py", ON_NEURON)
    run = project.pytest("--hw-smoke", "--hw-backends=neuron", NEURON_RT_VISIBLE_CORES="2-4")
    assert list(run.outcomes.values()) == ["passed"] * 3, run
    assert "send/receive was not run: neuron lacks it" in run.stdout


@needs("torch")
def test_tpu_chips_are_probed_in_turn_within_their_mask_and_the_launch_error_shows(project, machine):
    project.on(machine.vendor("tpu", count=4)).write("test_it.py", ON_TPU)
    project.environment |= {"TPU_VISIBLE_CHIPS": "2,3", "TPU_WORKER_HOSTNAMES": "a,b"}
    run = project.pytest("-k", "here")
    assert run.status == 0, run
    assert "tpu (2 x TPU v6e" in run.stdout, run
    run = project.pytest("-k", "ranks", "--hw-smoke", "--hw-backends=tpu")
    assert run.outcomes == {"test_ranks[tpu-ws1]": "error", "test_ranks[tpu-ws2]": "skipped", "smoke[tpu]": "skipped"}
    assert "ValueError: JOB_COMPLETION_INDEX" in run.cases["test_ranks[tpu-ws1]"].message


@pytest.mark.parametrize(
    ("arch", "size", "runs"),
    [("v6e", 2, False), ("v5e", 4, True), ("v6e", "all", True), ("v4", 2, True), ("v7", 1, False), ("v9", 3, True)],
)
def test_a_world_size_needs_a_topology(arch, size, runs):
    chips = tuple(Device(index=index, arch=arch) for index in range(8))
    inventory = with_backend(real("cpu"), "tpu", status="available", devices=chips, collective="tpu_dist")
    verdict = judge(Needs(world_size=size), "tpu", inventory)
    assert bool(verdict.devices) == runs
    assert runs or (verdict.category, "has topologies only for" in verdict.reason) == ("insufficient", True)


@needs("torch", "xdist")
def test_workers_take_turns_on_a_tpu_host(project, machine):
    source = """
        import pytest, time, torch
        @pytest.mark.parametrize("n", range(2))
        def test_it(hw_device, n):
            torch.ones(1).to(hw_device)
            time.sleep(1)
        """
    run = project.on(machine.vendor("tpu")).write("test_it.py", source).pytest("-n2", "--hw-backends=tpu")
    assert run.status == 0, run
