"""Ranks whose collectives disagree, ranks that only seem to, and the options of `hw_distributed`."""

import pytest

from harness import needs, torchrun

pytestmark = needs("torch")
PRELUDE = """
import os, time, pytest, torch, torch.distributed as dist
def ranks(size=2, **options): return pytest.mark.hw_distributed(size, timeout=100, **options)
pytestmark = pytest.mark.requires_backend("cpu")
me = int(os.environ.get("RANK", 0))
"""
MISMATCHES = """
@ranks()
def test_same_width(): dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][me]))
@ranks()
def test_aborts(): dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.float64][me]))
@ranks()
def test_shape(): dist.all_gather([torch.ones(5 - me, 3) for _ in range(2)], torch.ones(5 - me, 3))
@ranks()
def test_root(): dist.broadcast(torch.ones(1), src=me)
@ranks()
def test_operation(): dist.barrier() if me else dist.all_reduce(torch.ones(1))
@ranks()
def test_splits(): dist.all_to_all_single(torch.ones(3), torch.ones(3), [1, 2], [1, 2])
@ranks()
def test_order():
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    for group in groups[::-1] if me else groups:
        dist.all_reduce(torch.ones(1), group=group)
@ranks()
def test_missing(): me and dist.all_reduce(torch.ones(1))
@ranks()
def test_send(): pytest.left = dist.isend(torch.ones(1), 1 - me)
@ranks()
def test_ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    dist.barrier() if me else model(torch.ones(2)).sum().backward()
@ranks()
def test_waits():
    dist.irecv(torch.ones(1), 1 - me).wait()
    dist.send(torch.ones(1), 1 - me)
@ranks()
def test_ddp_on_a_subgroup():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    dist.barrier() if me else model(torch.ones(2)).sum().backward()
@ranks()
def test_mocked(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda: 8)
    dist.monitored_barrier() if me else dist.all_reduce(torch.ones(1))
@ranks()
def test_finally():
    try:
        assert me == 0, "as planned"
        dist.all_reduce(torch.ones(1))
    finally:
        dist.barrier()
@ranks(4)
def test_subgroups(): dist.all_reduce(torch.ones(1), group=dist.new_group([[0, 1], [2, 3]][me // 2]))
"""
OPTIONS = """
@ranks(check_collectives=False)
def test_unchecked(): dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][me]))
@ranks(check_collectives=False)
def test_unchecked_send(): pytest.left = dist.isend(torch.ones(1), 1 - me)
@ranks()
def test_inherits_nothing():
    got = torch.zeros(1)
    dist.recv(got, 0) if me else dist.send(torch.full([1], 7.0), 1)
    assert got.item() == 7 * me
@ranks(init_group=False)
@pytest.mark.parametrize("again", [0, 1])
def test_script(again):
    assert not dist.is_initialized()
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    assert (total.item(), dist.get_rank()) == (2, me)
@ranks(init_group=False)
def test_script_disagrees():
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][me]))
@ranks()
def test_twice(): dist.init_process_group("gloo")
@ranks(collective="mpi")
def test_lacking(): assert False
@ranks()
def test_all_fail():
    assert me == 7, "as planned"
"""
LEGAL = """
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
def net(): return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))

@ranks(4)
def test_uneven_and_objects():
    dist.all_to_all_single(torch.ones(10, 2), torch.ones(4 * (me + 1), 2), [1, 2, 3, 4], [me + 1] * 4)
    dist.all_gather_object([None] * 4, "x" * 100 * me)
    dist.gather_object("x" * me, [None] * 4 if me == 1 else None, dst=1)
    dist.broadcast_object_list(["x" * 100 * me], src=2)
    dist.scatter_object_list([None], ["x" * n for n in range(4)] if me == 0 else None)
    dist.send_object_list(["x" * me], me - 1) if me % 2 else dist.recv_object_list([None], me + 1)
    dist.send(torch.ones(1), 0) if me else [dist.recv(torch.ones(1)) for _ in range(3)]
@ranks(4)
def test_subgroups():
    own = [dist.new_group(half) for half in ([0, 1], [2, 3])][me // 2]
    for _ in range(1 + me // 2):
        dist.broadcast(torch.ones(1 + me // 2), src=me // 2 * 2, group=own)
    if me in (0, 3):
        dist.barrier(dist.new_group([0, 3], use_local_synchronization=True))
@ranks(4)
def test_a_slow_rank_and_a_refused_call():
    if me == 0:
        with pytest.raises(RuntimeError, match="invalid root"):
            dist.group.WORLD.broadcast(torch.ones(1), 9)
        time.sleep(3)
    dist.barrier()
    early = dist.irecv(torch.ones(1), me ^ 1)
    time.sleep(6)
    dist.send(torch.ones(1), me ^ 1)
    early.wait()
@ranks(4)
def test_ddp_with_uneven_inputs():
    model = nn.parallel.DistributedDataParallel(net(), find_unused_parameters=True)
    with model.join():
        for _ in range(1 + me):
            model(torch.ones(1 + me, 8)).sum().backward()
@ranks(4)
def test_fsdp2_over_tensor_parallel():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(net(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    model(torch.ones(1 + me // 2, 8)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
@ranks(4)
def test_pipeline():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    schedule = Schedule1F1B(PipelineStage(net(), me, 4, torch.device("cpu")), 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(*[torch.ones(8, 8)][: me == 0], target=torch.ones(8, 8) if me == 3 else None)
@ranks(4)
def test_compiled():
    def reduce(x):
        dist.all_reduce(x)
        torch._dynamo.graph_break()
        dist.barrier()
        return x + 1
    assert torch.compile(reduce, backend="aot_eager")(torch.ones(1)).item() == 5
"""


def run_of(new_project, source, *arguments):
    run = new_project().write("test_it.py", PRELUDE + source).pytest(*arguments)
    run.cases = {name.replace("[cpu]", ""): case for name, case in run.cases.items()}
    return run


@pytest.fixture(scope="module")
def mismatches(new_project):
    return run_of(new_project, MISMATCHES).cases


@pytest.fixture(scope="module")
def options(new_project):
    return run_of(new_project, OPTIONS).cases


@pytest.mark.parametrize(
    ("name", "first_line"),
    [
        ("same_width", "the ranks disagree on the dtype of all_reduce: float32 on rank 0 and int32 on rank 1"),
        ("aborts", "the ranks disagree on the dtype of all_reduce: float32 on rank 0 and float64 on rank 1"),
        ("shape", "the ranks disagree on the shape of all_gather: [5, 3] on rank 0 and [4, 3] on rank 1"),
        ("root", "the ranks disagree on the root of broadcast: 0 on rank 0 and 1 on rank 1"),
        ("operation", "the ranks call different collectives: all_reduce on rank 0 and barrier on rank 1"),
        ("splits", "the ranks disagree on the splits of all_to_all: rank 0 sends 2 elements to rank 1"),
        ("order", "the ranks wait for each other, as their calls differ in order"),
        ("missing", "rank 0 ended the test without meeting the all_reduce of rank 1"),
        ("send", "ended the test without meeting the send of rank"),
        ("ddp", "the ranks call different collectives: all_reduce on rank 0 and barrier on rank 1"),
        ("waits", "the ranks wait for each other"),
        ("ddp_on_a_subgroup", "the ranks wait for each other"),
        ("mocked", "the ranks call different collectives: all_reduce on rank 0 and monitored_barrier on rank 1"),
        ("subgroups", "the ranks' new_group calls differ: [0, 1] on rank"),
    ],
)
def test_a_mismatch_fails_long_before_the_timeout_and_shows_the_source(mismatches, name, first_line):
    case = mismatches[f"test_{name}"]
    assert case.outcome == "failed", case.message
    assert first_line in case.message
    assert case.seconds < 30
    assert "test_it.py:" in case.text
    assert "dist." in case.text


def test_an_exception_that_led_to_the_mismatch_is_shown(mismatches):
    assert "Rank 1 made its call while handling AssertionError: as planned" in mismatches["test_finally"].text


def test_legal_differences_raise_no_alarm(new_project):
    run = run_of(new_project, LEGAL)
    assert list(run.outcomes.values()) == ["passed"] * 7, run


def test_unchecked_ranks_pass_and_are_still_replaced_after_a_stray_send(options):
    names = ("test_unchecked", "test_unchecked_send", "test_inherits_nothing")
    assert [options[name].outcome for name in names] == ["passed"] * 3


def test_a_script_makes_its_own_group(options):
    assert [options[f"test_script[cpu-{again}]"].outcome for again in (0, 1)] == ["passed"] * 2
    assert "disagree on the dtype" in options["test_script_disagrees"].message
    assert "twice" in options["test_twice"].message
    assert "init_group=False" in options["test_twice"].message


def test_a_library_that_torch_lacks_is_a_skip(options):
    case = options["test_lacking"]
    assert case.outcome == "skipped"
    assert case.message == "needs the collective library mpi; this installation of torch lacks it"


def test_ranks_that_fail_at_one_line_share_a_traceback(options):
    text = options["test_all_fail"].text
    assert "ranks 0 and 1 (cpu) at" in text
    assert text.count("def test_all_fail") == 1
    assert "assert 0 == 7" in text
    assert "assert 1 == 7" in text


@pytest.mark.variation
def test_under_torchrun_too(project):
    project.write("test_it.py", PRELUDE + MISMATCHES + OPTIONS)
    selection = "same_width or test_order or waits or missing or script or inherits"
    for run in torchrun(project, lambda node: project.pytest_command("-q", "-k", selection)):
        assert "5 failed, 3 passed" in run.stdout, run
        assert "the dtype of all_reduce: float32 on rank 0 and int32 on rank 1" in run.stdout
        assert "the ranks wait for each other" in run.stdout
        assert "rank 0 ended the test without meeting" in run.stdout
