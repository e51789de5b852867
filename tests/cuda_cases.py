"""What CUDA and NCCL do differently from the CPU and gloo. Each test runs on the test double, and on real cards.

`cards` is a project on a machine that has them.
"""

import sys
import textwrap

import pytest

from harness import wait_until

PRELUDE = """
import os, time, pytest, torch, torch.distributed as dist
pytestmark = pytest.mark.requires_backend("cuda")
one_rank, two_ranks = (pytest.mark.hw_distributed(size, timeout=100) for size in (1, 2))
def ones(): return torch.ones(4, device="cuda")
def most_of_the_card():
    return torch.empty(torch.cuda.get_device_properties(0).total_memory * 6 // 10, dtype=torch.uint8, device="cuda")
"""
HOG = """
import sys, torch
held, size = [], torch.cuda.get_device_properties(0).total_memory
while size >= 1 << 10:
    try:
        held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        size //= 2
open("full", "w").close()
sys.stdin.read()
"""
#: Far below the tests' timeout, and below the wait after a skip.
SOON = 12


def run_tests(cards, source, *arguments):
    run = cards.write("test_it.py", PRELUDE + textwrap.dedent(source)).pytest(*arguments)
    run.cases = {name.partition("[")[0]: case for name, case in run.cases.items()}
    return run


class OnOneCard:
    def test_a_lone_rank_that_kills_its_context_is_replaced(self, cards):
        run = run_tests(
            cards,
            """
            @one_rank
            def test_kills(): ones()[torch.tensor([9], device="cuda")].cpu()
            @one_rank
            def test_next(): assert ones().sum().item() == 4
            """,
        )
        assert run.outcomes == {"test_kills": "failed", "test_next": "passed"}, run

    def test_freed_memory_is_given_back_before_another_process_needs_it(self, cards):
        run = run_tests(
            cards,
            """
            def test_here(): most_of_the_card()
            @one_rank
            def test_in_a_rank(): most_of_the_card()
            def test_kills(): ones()[torch.tensor([9], device="cuda")].cpu()
            def test_in_a_child_that_stays(): most_of_the_card()
            @one_rank
            def test_beside_the_child(): most_of_the_card()
            """,
        )
        assert [name for name, outcome in run.outcomes.items() if outcome != "passed"] == ["test_kills"], run
        assert len(run.outcomes) == 5

    def test_a_full_card_is_busy_and_not_at_fault(self, cards):
        with cards.start("-c", HOG) as hog:
            wait_until(lambda: (cards.folder / "full").exists() or hog.poll() is not None)
            shown, doctor = cards.hwmatrix("show", "--refresh", "--json"), cards.hwmatrix("doctor", "--json")
        assert [device["busy"] for device in shown.json["backends"]["cuda"]["faulty"]] == [True], shown
        (check,) = [check for check in doctor.json["checks"] if "cuda:0 is busy" in check["found"]]
        assert "Other processes" in check["remedy"]
        assert "reboot" not in check["remedy"]

    def test_a_graph_of_a_wider_fixture_keeps_its_workspace(self, cards):
        run = run_tests(
            cards,
            """
            @pytest.fixture(scope="module")
            def captured(hw_device):
                graph, square = torch.cuda.CUDAGraph(), torch.ones(64, 64, device=hw_device)
                square @ square
                with torch.cuda.graph(graph):
                    product = square @ square
                return graph, product, square
            kept = []
            def test_leaks(captured): kept.append(ones())
            def test_replays(captured):
                captured[0].replay()
                assert captured[1].cpu().unique().tolist() == [64]
            """,
        )
        assert run.outcomes == {"test_leaks": "passed", "test_replays": "passed"}, run

    def test_a_preloaded_module_that_counts_devices_does_not_spoil_the_ranks(self, cards):
        cards.write("counts.py", "import torch\ntorch._C._cuda_getDeviceCount()")
        run = run_tests(cards, "@one_rank\ndef test_it(): assert ones().sum().item() == 4", "-o", "hw_preload=counts")
        assert run.outcomes == {"test_it": "passed"}, run
        assert "ranks start as fresh interpreters" in run.stdout or sys.platform != "linux"


class OnTwoCards:
    def test_ranks_have_their_cards_as_their_local_ranks(self, cards):
        run = run_tests(
            cards,
            """
            @two_ranks
            def test_it(hw_rank, hw_inventory):
                assert hw_rank.device == f"cuda:{os.environ['LOCAL_RANK']}" == str(ones().device)
                seen = [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())]
                assert seen == os.environ["CUDA_VISIBLE_DEVICES"].split(",")
                assert [(each.index, each.uuid) for each in hw_inventory.backend("cuda").devices] == [*enumerate(seen)]
                assert len(seen) == 2
            """,
        )
        assert run.outcomes == {"test_it": "passed"}, run

    @pytest.mark.parametrize("behind", [0, 1])
    def test_the_rank_that_is_behind_is_blamed_for_a_hang(self, cards, behind):
        source = f"""
            @pytest.mark.hw_distributed(2, timeout=3)
            def test_it(hw_rank):
                total = ones()
                time.sleep(100 * (hw_rank.rank == {behind}))
                dist.all_reduce(total)
                total.sum().item()
            """
        case = run_tests(cards, source).cases["test_it"]
        assert case.message.startswith(f"rank {behind} timed out after 3 s, still running"), case.text
        assert f"waits for rank {behind}" in case.text

    def test_ranks_that_wait_on_their_device_are_stopped_after_an_xfail_or_a_skip(self, cards):
        run = run_tests(
            cards,
            """
            def leave_then_reduce(rank, leave):
                total = ones()
                leave("on purpose") if rank.rank else dist.all_reduce(total)
                total.sum().item()
            @two_ranks
            def test_xfails(hw_rank): leave_then_reduce(hw_rank, pytest.xfail)
            @two_ranks
            def test_skips(hw_rank): leave_then_reduce(hw_rank, pytest.skip)
            """,
        )
        assert run.outcomes == {"test_xfails": "xfailed", "test_skips": "failed"}, run
        assert all(case.seconds < SOON for case in run.cases.values())

    def test_a_stray_collective_or_send_is_named_and_not_waited_for(self, cards):
        run = run_tests(
            cards,
            """
            @two_ranks
            def test_reduces(hw_rank): hw_rank.rank and dist.all_reduce(ones())
            @two_ranks
            def test_sends(hw_rank): dist.isend(ones(), 1 - hw_rank.rank)
            """,
        )
        assert "without meeting the all_reduce of rank 1" in run.cases["test_reduces"].message, run
        assert "rank 0 in send for rank 1; rank 1 in send for rank 0" in run.cases["test_sends"].message, run
        assert all(case.seconds < SOON for case in run.cases.values())

    def test_a_group_that_only_its_members_make_works_and_a_bare_barrier_does_not_warn(self, cards):
        run = run_tests(
            cards,
            """
            @pytest.mark.filterwarnings("error")
            @pytest.mark.hw_distributed(2, timeout=20)
            def test_it(hw_rank):
                if hw_rank.rank:
                    dist.all_reduce(ones(), group=dist.new_group([1], use_local_synchronization=True))
                dist.barrier()
            """,
        )
        assert run.outcomes == {"test_it": "passed"}, run
