"""Whole pytest runs of two-rank all-reduce tests, beside the other runners."""

from benchmarks.measure import Row, Workspace, medians, ratio

BODY = """
import pytest, torch, torch.distributed as dist

def all_reduce():
    total = torch.ones(4)
    dist.all_reduce(total)
    assert total.tolist() == [2] * 4
"""
RUNNERS = {
    "ours": """
@pytest.mark.requires_backend("cpu")
@pytest.mark.hw_distributed(world_size=2)
@pytest.mark.parametrize("n", range({count}))
def test_it(n):
    all_reduce()
""",
    "accelerate": """
from accelerate import PartialState, debug_launcher

def body():
    PartialState(cpu=True)
    all_reduce()

@pytest.mark.parametrize("n", range({count}))
def test_it(n):
    debug_launcher(body, num_processes=2)
""",
    "continuous": """
from torch.testing._internal import common_distributed

class Test(common_distributed.MultiProcContinuousTest):
    world_size = 2
    backend_str = classmethod(lambda cls: "gloo")

for n in range({count}):
    setattr(Test, f"test_{{n}}", lambda self: all_reduce())
""",
    "empty": """
@pytest.mark.requires_backend("cpu")
@pytest.mark.hw_distributed(world_size=2)
@pytest.mark.parametrize("n", range({count}))
def test_it(n): pass
""",
    "plain": """
@pytest.mark.parametrize("n", range({count}))
def test_it(n): pass
""",
    "memory": """
import psutil

@pytest.mark.requires_backend("cpu")
@pytest.mark.hw_distributed(world_size=2)
@pytest.mark.parametrize("n", range({count}))
def test_it(n, hw_rank):
    all_reduce()
    if n in (100, {count} - 1) and hw_rank.rank == 0:
        print("resident", psutil.Process().memory_info().rss)
""",
}


def measure(space: Workspace) -> list[Row]:
    def runner(name: str, count: int, *options: str):
        space.write(f"test_{name}_{count}.py", BODY + RUNNERS[name].format(count=count))
        return space.pytest(f"test_{name}_{count}.py", *options, plugin=name in ("ours", "empty", "memory"))

    ours_100, accelerate = medians(5, runner("ours", 100), runner("accelerate", 100))
    ours_20, continuous, plain_20 = medians(3, runner("ours", 20), runner("continuous", 20), runner("plain", 20))
    totals = medians(3, *(runner(name, count) for name in ("empty", "plain") for count in (20, 1020)))
    ours_each, plain_each = totals[1] - totals[0], totals[3] - totals[2]  # for 1,000 tests, and so in ms for one
    early, late = (
        int(line.split()[-1]) / 1e6 for line in runner("memory", 1000, "-s")().splitlines() if "resident" in line
    )
    return [
        ratio("100 two-rank tests / accelerate's debug_launcher", ours_100, accelerate, at_most=0.4),
        ratio("MultiProcContinuousTest / ours, 20 tests", continuous, ours_20, at_least=2.5),
        ratio("20 two-rank tests / 20 plain ones that import torch", ours_20, plain_20),
        Row(
            "one more empty test on warm ranks, beyond a plain one",
            ours_each - plain_each,
            " ms",
            f"{ours_each:.2f} ms - {plain_each:.2f} ms",
            at_most=5,
        ),
        Row(
            "a rank's memory, test 1,000 / test 100", late / early, "x", f"{late:.0f} MB / {early:.0f} MB", at_most=1.05
        ),
    ]
