"""A whole pytest run of two-rank all-reduce tests, beside the same tests on accelerate's launcher."""

from benchmarks.measure import Row, Workspace, medians, ratio

BODY = """
import pytest, torch, torch.distributed as dist

def all_reduce():
    total = torch.ones(4)
    dist.all_reduce(total)
    assert total.tolist() == [2] * 4
"""
OURS = """
@pytest.mark.requires_backend("cpu")
@pytest.mark.hw_distributed(world_size=2)
@pytest.mark.parametrize("n", range(100))
def test_it(n):
    all_reduce()
"""
ACCELERATE = """
from accelerate import PartialState, debug_launcher

def body():
    PartialState(cpu=True)
    all_reduce()

@pytest.mark.parametrize("n", range(100))
def test_it(n):
    debug_launcher(body, num_processes=2)
"""


def measure(space: Workspace) -> list[Row]:
    space.write("test_ours.py", BODY + OURS)
    space.write("test_accelerate.py", BODY + ACCELERATE)
    ours, accelerate = medians(5, space.pytest("test_ours.py"), space.pytest("test_accelerate.py", plugin=False))
    return [ratio("100 two-rank tests / accelerate's debug_launcher", ours, accelerate, at_most=0.4)]
