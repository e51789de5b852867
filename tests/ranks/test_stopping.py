"""When a rank that is still running is stopped, after another has skipped or failed."""

import pytest

from harness import needs
from pytest_hwmatrix._model.details import Details
from pytest_hwmatrix._ranks.results import Phase, RankResult
from pytest_hwmatrix._ranks.stopping import should_stop

IN_TORCH = '  File "/site/torch/distributed/checkpoint/filesystem.py", line 9 in read_data\n'
STATES = {"at work": {}, "in torch.distributed": {"stacks": IN_TORCH}, "in an unmet call": {"is_ahead": True}}


def ended_with(outcome):
    phase = Phase(when="call", outcome="skipped" if outcome == "limit" else outcome)
    if outcome == "limit":
        Details(phase.details).limits = ["Triton"]
    return RankResult(rank=1, device="cpu", phases=[Phase(when="setup"), phase])


@pytest.mark.parametrize(
    ("other", "state", "seconds", "is_stopped"),
    [
        ("skipped", "at work", 1000, False),
        ("skipped", "in torch.distributed", 1000, False),
        ("skipped", "in an unmet call", 0, True),
        ("limit", "at work", 1000, False),
        ("limit", "in torch.distributed", 0, True),
        ("limit", "in an unmet call", 0, True),
        ("xfailed", "at work", 1000, False),
        ("xfailed", "in torch.distributed", 0, True),
        ("failed", "at work", 2, False),
        ("failed", "at work", 3, True),
        ("failed", "in torch.distributed", 0, True),
    ],
)
def test_only_a_failure_stops_a_rank_that_is_at_work(other, state, seconds, is_stopped):
    rank = RankResult(rank=0, device="cpu", phases=[Phase(when="setup")], **STATES[state])
    assert should_stop(rank, [rank, ended_with(other)], seconds) == is_stopped


SUITE = """
import time, pytest, torch.distributed as dist
pytestmark = pytest.mark.hw_distributed(2)

def test_skips_after_work_in_torch(hw_rank):
    end = time.monotonic() + 3
    while hw_rank.rank == 0 and time.monotonic() < end:
        for _ in range(10_000):
            dist.get_rank()
    pytest.skip("no data")

@pytest.fixture(scope="module")
def slow_to_clean_up():
    yield
    time.sleep(4)
    raise RuntimeError("the cleanup has failed")

@pytest.mark.xfail
def test_expected_failure(slow_to_clean_up, hw_rank):
    assert hw_rank.rank == 0
    dist.barrier()

def test_keeps_the_module_open(): ...
"""


@needs("torch")
def test_slow_ranks_come_to_their_own_results(project):
    run = project.write("test_it.py", SUITE).pytest()
    assert run.outcomes["test_skips_after_work_in_torch[cpu]"] == "skipped", run
    assert "RuntimeError: the cleanup has failed" in run.stdout
    assert run.status == 1
